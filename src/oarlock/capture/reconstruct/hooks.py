"""Registers a traced hook for real, if its tensor outlives the graph.

As a node of the graph it would run after the hooks that the tensor gets later, and `retain_grads`
and `paddle.grad` would not see what it returns. Where it has to stay a node, watching the tensor
is an error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.capture.state import tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicTensor
from oarlock.graph import Block, Node, Value
from oarlock.host import gradients
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, gradient
from oarlock.transforms.queries import is_control, yielded_values

_WATCHED = (
    "a hook, `retain_grads` or `paddle.grad` watches a tensor, and would miss what its compiled "
    "hook from {} returns. Register that hook in a function marked `force_dynamic`"
)


class TracedHook(NamedTuple):
    """`value` is the result of the `custom_gradient` node that stands for the function."""

    tensor: SymbolicTensor
    function: Any
    value: Value


def hand_over_hooks(ctx: Context, roots: Sequence[Any]) -> None:
    """The `roots` outlive the segment, as do the effects."""
    hooks = [x for x in ctx.autograd.handles if type(x) is TracedHook]
    if not hooks or ctx.request.sizes_are_free:
        return
    objects = ctx.heap.reachable([*roots, *ctx.heap.roots()])
    reached = [x for x in objects if type(x) is SymbolicTensor and not x.origin]
    # A backward pass within the graph needs the nodes.
    if not any(node.op is gradient for node in ctx.graph.body.walk()):
        _register(ctx, hooks, set(reached))
    hooked = hooked_values(ctx.graph.body)
    for tensor in reached if hooked else ():
        if node := hooked.get(tensors.operand_of(tensor).value):
            message = _WATCHED.format(node.location)
            ctx.effects.defer(gradients.refuse_hooks, tensor, message)


def hooked_values(body: Block) -> dict[Value, Node]:
    """What may be the result of a hook that changes the gradient, and the hook's node."""
    hooked: dict[Value, Node] = {}
    edges: list[tuple[Value, Value]] = []
    for node in body.walk():
        if custom_gradient.is_hook(node):
            edges.append((node.inputs[0], node.output))
            if node.blocks[0].results != node.blocks[0].params[1:]:
                hooked[node.output] = node
        elif is_control(node):
            for block in node.blocks:
                results = yielded_values(node, block)
                edges += zip(results, node.outputs, strict=True)
                for carried in (node.inputs, results):
                    edges += zip(carried, block.params, strict=False)
    while more := {new: hooked[old] for old, new in edges if old in hooked and new not in hooked}:
        hooked |= more
    return hooked


def _register(ctx: Context, hooks: list[TracedHook], reached: set[SymbolicTensor]) -> None:
    values = {x.tensor: _value_of(x.tensor) for x in hooks if x.tensor in reached}
    for tensor, function, value in hooks:
        node = value.node
        if node is not None and values.get(tensor) is value and node in ctx.graph.body.nodes:
            values[tensor] = node.inputs[0]  # It may have a later hook.
            node.op, node.attrs = p.reshape, {"shape": node.output.shape}
            node.inputs, node.blocks = node.inputs[:1], []
            ctx.effects.defer(host.Tensor.register_hook, tensor, function)


def _value_of(tensor: SymbolicTensor) -> Value | None:
    """None unless the tensor is handed out as a result of the graph, on the tape."""
    operand = tensors.operand_of(tensor)
    return None if tensor.views or operand.stop_gradient else operand.value
