"""`paddle.grad` as a node, and the operands and seeds that it shares with `backward`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.table import rule
from oarlock.capture.state import tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicTensor
from oarlock.graph import Value, sizes
from oarlock.host import eager, tape
from oarlock.ops import primitives as p
from oarlock.ops.autograd import GradientOperands, custom_gradient, gradient
from oarlock.ops.operands import Operand
from oarlock.ops.taping import before_writes
from oarlock.transforms.autodiff.activity import ancestors
from oarlock.transforms.queries import made_by


def tensor_operands(ctx: Context, items: Any) -> list[Any]:
    resolved = [ctx.resolve(item) for item in members(ctx, items) or ()]
    if not all(item is None or type(item) is SymbolicTensor for item in resolved):
        raise Unsupported("autograd-state", "a gradient is asked of a tensor that is not dense")
    return [item and tensors.operand_of(item) for item in resolved]


def fitted_gradient(ctx: Context, grad: Value, x: Value) -> Value:
    pairs = zip(grad.shape, x.shape, strict=False)
    is_alike = (grad.dtype, grad.rank) == (x.dtype, x.rank)
    if not (is_alike and all(ctx.builder.holds(sizes.equal(a, b)) for a, b in pairs)):
        raise Unsupported("autograd-state", f"a {grad.type} is the gradient of a {x.type}")
    return p.broadcast(grad, x.shape)


def filled_like(ctx: Context, model: Operand, number: int) -> SymbolicTensor:
    dtype, place = eager.PADDLE_DTYPES[model.value.dtype], eager.place_of(model.device)
    return tensors.call_kernel(ctx, "full_like", tensors.new_tensor(model), number, dtype, place)


def seeds_of(ctx: Context, pairs: Iterable[tuple[Operand, Operand | None]]) -> list[Value]:
    """The seed cotangents, given each output and the caller's gradient for it or None."""
    return [
        fitted_gradient(ctx, seed.value, output.value)
        if seed
        else filled_like(ctx, output, 1).operand.value
        for output, seed in pairs
    ]


@rule(tape.run_partial_grad)
def _grad(
    ctx: Context,
    outputs: Any,
    inputs: Any,
    seeds: Any,
    retain_graph: Any,
    create_graph: Any,
    only_inputs: Any,
    allow_unused: Any,
    stops: Any,
    path: Any,
    /,
) -> list[Any]:
    outputs, inputs, seeds, stops = (
        tensor_operands(ctx, x) for x in (outputs, inputs, seeds, stops)
    )
    inputs = [replace(x, value=_watched(x.value)) for x in inputs]
    targets, ends = [x.value for x in inputs], [x.value for x in stops]
    if any(x.stop_gradient for x in (*outputs, *inputs)) or len(set(targets)) < len(targets):
        raise will_raise("`paddle.grad` is given a tensor twice, or one with `stop_gradient`")
    if type(create_graph) is not bool or type(allow_unused) is not bool or path is not None:
        raise Unsupported("autograd-state", "`paddle.grad` is given options that vary, or a path")
    reached = ancestors([x.value for x in outputs], ends)
    _refuse_paths_from_outside(ctx, reached, targets)
    used = [x for x in targets if _may_be_reached(ctx, x, reached)]
    if len(used) < len(targets) and not allow_unused:
        raise will_raise("an input of `paddle.grad` is unused")
    if not used:
        return [None] * len(targets)
    ctx.builder.location = ctx.user_location()
    given = seeds_of(ctx, zip(outputs, seeds or [None] * len(outputs), strict=True))
    operands = GradientOperands([x.value for x in outputs], given, used, ends)
    create_graph = create_graph and tensors.is_grad_enabled(ctx)
    grads = dict(
        zip(used, gradient(operands, create_graph, allow_unused=allow_unused), strict=True)
    )
    ctx.work += 1
    return [
        tensors.new_tensor(Operand(grads[x.value], None, not create_graph, x.device))
        if x.value in grads
        else None
        for x in inputs
    ]


def _watched(value: Value) -> Value:
    """The value with a tensor's gradient: that of all its uses, as its hooks return it."""
    value = before_writes(value)
    if (node := made_by(value, custom_gradient)) and not custom_gradient.is_pylayers(value):
        return _watched(*custom_gradient.sources(node))
    return value


def _may_be_reached(ctx: Context, target: Value, reached: set[Value]) -> bool:
    """Whether a gradient may reach the target, perhaps by a loop's phi or a sibling result."""
    inputs = set(ctx.graph.body.params)
    is_from_block = target.node is not None and target.node.op in (p.branch, p.loop)
    return target in reached or any(
        x not in inputs if x.node is None else is_from_block and x.node is target.node
        for x in reached
    )


def _refuse_paths_from_outside(ctx: Context, reached: set[Value], targets: list[Value]) -> None:
    """Refuses a gradient across inputs: the graph cannot see how one was computed from another."""
    params, guards = ctx.graph.body.params, ctx.guards
    real = {tensor.origin.code: x for x, tensor in ctx.inputs.tensors.values() if tensor.origin}
    codes = dict(zip(params, ctx.inputs.codes, strict=True))
    sources = [codes[x] for x in params if x in reached and codes[x] in real]
    ends = [codes[x] for x in targets if codes.get(x) in real]
    if not ends or (sources == ends and len(ends) == 1):
        return
    code = f"{guards.constant(tape.leads_to)}([{', '.join(sources)}], [{', '.join(ends)}])"
    origin = guards.read(code, "whether the inputs of `paddle.grad` led to other tensors")
    if ctx.inputs.lift(origin, tape.leads_to([real[x] for x in sources], [real[x] for x in ends])):
        reason = "`paddle.grad` goes back over ops from before this graph"
        raise Unsupported("autograd-state", reason)
