"""`backward` as a node, and the functions that read and clear what it leaves."""

from typing import Any

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.rules.autograd import seeds_of, tensor_operands
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.table import FOLLOW, add_rule, method, rule
from oarlock.capture.state import gradients, numbers
from oarlock.capture.state.context import Context, Refused
from oarlock.capture.state.values import SymbolicTensor
from oarlock.graph import Block, Node, Value
from oarlock.graph.reachability import reachable
from oarlock.host import gradients as host
from oarlock.host.eager import PADDLE_DTYPES, Tensor
from oarlock.host.names import GRADIENT
from oarlock.host.parallel import take_gradient
from oarlock.host.tensors import is_parameter
from oarlock.ops import primitives as p
from oarlock.ops.autograd import GradientOperands, gradient, leaf
from oarlock.ops.calls import call, call_of
from oarlock.ops.taping import has_sparse_gradient
from oarlock.transforms.autodiff.activity import ancestors, gradient_inputs, sure_ancestors

add_rule(method(Tensor, GRADIENT), gradients.read)


@rule(host.all_gradients)
def _all_gradients(ctx: Context, leaves: Any, /) -> Any:
    if (items := members(ctx, leaves)) is None:
        return FOLLOW
    items = list(map(ctx.resolve, items))
    return [
        None if gradients.has_slot(ctx, x) and x.operand.stop_gradient else gradients.read(ctx, x)
        for x in items
    ]


@rule(host.gradient_dtypes)
def _gradient_dtypes(ctx: Context, leaves: Any, /) -> Any:
    grads = _all_gradients(ctx, leaves)
    if grads is FOLLOW or None in grads:
        return FOLLOW
    return [PADDLE_DTYPES[grad.operand.value.dtype] for grad in grads]


@rule(method(Tensor, "clear_gradient"))
def _clear_gradient(ctx: Context, tensor: Any, /, *args: Any, **ignored: Any) -> Any:
    set_to_zero = numbers.specialize(ctx, args[0]) if args else True  # Paddle reads no keyword.
    if type(set_to_zero) is not bool or len(args) > 1:
        return FOLLOW
    gradients.clear(ctx, tensor, set_to_zero)
    return None


@rule(take_gradient)
def _take_gradient(ctx: Context, tensor: Any, /) -> Any:
    return gradients.take_uncertain(ctx, tensor) or FOLLOW


@rule(host.run_backward)
def _backward(ctx: Context, outputs: Any, seeds: Any, retain_graph: Any, path: Any, /) -> None:
    refuse_if_left_to_paddle(ctx)
    outputs, seeds = tensor_operands(ctx, outputs), tensor_operands(ctx, seeds)
    retain_graph = numbers.specialize(ctx, retain_graph)
    if type(retain_graph) is not bool or path is not None:
        raise Unsupported("autograd-state", "`backward` is given a path, or unusual options")
    pairs = zip(outputs, seeds or [None] * len(outputs), strict=True)
    taped = [(output, seed) for output, seed in pairs if not output.stop_gradient]
    ends, leaves = [output.value for output, _ in taped], _leaves(ctx)
    reached = ancestors(ends, leaves)
    targets = [value for value in leaves if value in reached]
    _check_tape(ctx, reached - leaves.keys(), [leaves[value] for value in targets])
    ctx.autograd.has_run_backward = True
    if not targets:
        return
    ctx.builder.location = ctx.user_location()
    sure = _sure_leaves(ctx, ends, leaves, reached)
    addends = [gradients.addend(ctx, leaves[value], value in sure) for value in targets]
    operands = GradientOperands(ends, seeds_of(ctx, taped), targets, [])
    grads = gradient(operands, create_graph=False, reports=True)
    flags = grads[len(targets) :]
    for value, grad, flag, (held, adds) in zip(targets, grads, flags, addends, strict=False):
        if value in sure and not adds:
            p.check(flag, "a tensor that `backward` was to reach has no gradient")
        try:
            gradients.receive(ctx, leaves[value], grad, None if value in sure else flag, held, adds)
        except Unsupported as refusal:  # Other leaves have theirs already.
            _leave_to_paddle(ctx, refusal.name, refusal.reason)
    ctx.work += 1
    if not retain_graph:
        freed = _computed_from(targets, reached)
        ctx.autograd.freed_values |= freed
        ctx.facts.update((("freed", value), True) for value in freed)


def _leaves(ctx: Context) -> dict[Value, SymbolicTensor]:
    """The tensors at which the tape may end, by what they hold now."""
    known = [*(tensor for _, tensor in ctx.inputs.tensors.values()), *ctx.autograd.leaves]
    taped = (x for x in known if not (x.is_cut or x.storage.contents.stop_gradient))
    grads = ctx.autograd.gradient_values
    return {x.storage.contents.value: x for x in taped if x.first_value not in grads}


def _sure_leaves(
    ctx: Context, ends: list[Value], leaves: dict[Value, SymbolicTensor], reached: set[Value]
) -> set[Value]:
    """The leaves that are assumed to get a gradient on every path.

    A derivative need not depend on all that it was taken from: that of a ReLU network does not on
    its input. It is assumed to on parameters, since an optimizer has to know which have gradients.
    """
    sure = sure_ancestors(ends, leaves).intersection(leaves)
    if derivatives := {x for x in reached if x.node and x.node.op is gradient}:
        direct = sure_ancestors(ends, derivatives.union(leaves))
        return {x for x in sure if x in direct or _is_parameter(ctx, leaves[x])}
    return sure


def _is_parameter(ctx: Context, x: SymbolicTensor) -> bool:
    return x.origin is not None and is_parameter(ctx.inputs.real_tensors[x])


def _computed_from(targets: list[Value], reached: set[Value]) -> set[Value]:
    users: dict[Value, list[Value]] = {}
    for value in reached.difference(targets):
        for source in gradient_inputs(value.node) if value.node else ():
            users.setdefault(source, []).append(value)
    return reachable(targets, lambda value: users.get(value, ())).difference(targets)


def _check_tape(ctx: Context, inner: set[Value], leaves: list[SymbolicTensor]) -> None:
    """Refuses a backward pass that would do more than give gradients to the leaves."""
    if any(("freed", value) in ctx.facts for value in inner):
        _leave_to_paddle(ctx, "raises", "`backward` goes through a graph that has been freed")
    for value in inner - ctx.autograd.gradient_values:
        passed = ctx.graph.added_input(value)
        if value.node is None and passed is None:
            raise Unsupported("autograd-state", "`backward` goes back into earlier trips of a loop")
        is_leaf = passed.requires_grad if passed else value.node and value.node.op is leaf
        if is_leaf:
            _leave_to_paddle(ctx, "autograd-state", "a leaf changes between its use and `backward`")
    nodes = list({value.node for value in inner if value.node})
    if any(map(_has_sparse_gradient, Block(nodes=nodes).walk())):
        raise Unsupported("autograd-state", "`backward` gives a sparse gradient")
    for x in leaves:
        ctx.autograd.settled(x)
        words = "whether {} is a leaf without hooks"
        if x.origin and not ctx.inputs.ask(host.is_plain_leaf, x, words):
            reason = f"`backward` reaches `{x.origin.path}`, which has hooks or is not a leaf"
            raise Unsupported("autograd-state", reason)


def refuse_if_left_to_paddle(ctx: Context) -> None:
    if cause := ctx.speculation_log.reason("real-call", host.run_backward):
        raise Refused(cause)


def _leave_to_paddle(ctx: Context, name: str, reason: str) -> None:
    """Restarts to leave `backward` to Paddle, whose tape must also see earlier steps."""
    cause = Break(name, reason, ctx.user_location())
    ctx.speculation_log.restart("real-call", host.run_backward, reason=cause)


def _has_sparse_gradient(node: Node) -> bool:
    return node.op is call and has_sparse_gradient(call_of(node).op, call_of(node).args)
