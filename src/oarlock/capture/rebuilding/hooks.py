"""Registers a traced hook for real, if its tensor outlives the graph.

As a node of the graph it would run after the hooks that the tensor gets later, and `retain_grads`
and `paddle.grad` would not see what it returns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.capture.state import tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicTensor
from oarlock.graph import Value
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.autograd import gradient


class TracedHook(NamedTuple):
    """`value` is the result of the `custom_gradient` node that stands for the function."""

    tensor: SymbolicTensor
    function: Any
    value: Value


def hand_over_hooks(ctx: Context, roots: Sequence[Any]) -> None:
    """The `roots` outlive the segment, as do the effects."""
    hooks = [x for x in ctx.handles if type(x) is TracedHook]
    if not hooks or ctx.request.sizes_are_free:
        return
    if any(node.op is gradient for node in ctx.graph.body.walk()):
        return  # The graph's own backward pass needs them.
    reached = set(map(id, ctx.heap.reachable([*roots, *ctx.heap.roots()])))
    values = {x.tensor: _value_of(x.tensor) for x in hooks if id(x.tensor) in reached}
    position = len(ctx.events)
    for tensor, function, value in reversed(hooks):
        node = value.node
        if node is not None and values.get(tensor) is value and node in ctx.graph.body.nodes:
            values[tensor] = node.inputs[0]  # It may have an earlier hook.
            node.op, node.attrs = p.reshape, {"shape": node.output.shape}
            node.inputs, node.blocks = node.inputs[:1], []
            ctx.events.insert(position, (_call, host.Tensor.register_hook, (tensor, function), {}))


def _value_of(tensor: SymbolicTensor) -> Value | None:
    """None unless the tensor is handed out as a result of the graph, on the tape."""
    operand = tensors.operand_of(tensor)
    return None if tensor.views or operand.stop_gradient else operand.value


def _call(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **kwargs)
