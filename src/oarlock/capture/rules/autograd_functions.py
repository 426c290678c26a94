"""Backward passes that the user wrote, as blocks of a `custom_gradient` node.

The polyfills trace such code in line. These rules then cut its nodes out of the graph.
`recompute` is traced in line too, and its nodes are marked so that their results are not stored.
"""

import dis
import itertools
import types
from dataclasses import dataclass, field, replace
from typing import Any

import paddle

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.polyfills import autograd as polyfills
from oarlock.capture.reconstruct.hooks import TracedHook, hooked_values
from oarlock.capture.rules.autograd import filled_like, fitted_gradient
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.table import FOLLOW, add_rule_with, rule
from oarlock.capture.rules.table import replace as replace_by
from oarlock.capture.rules.whole_calls import as_a_whole, whole_calls
from oarlock.capture.state import layout, taping, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import Storage, SymbolicTensor
from oarlock.graph import Block, Node, Value
from oarlock.host import tape
from oarlock.host import tensors as host
from oarlock.ops.autograd import Presence, TracedBackward, custom_gradient, leaf
from oarlock.ops.calls import call, communicates, is_collective
from oarlock.transforms.queries import is_control, reads

_MOST_OPTIONAL_GRADIENTS = 3
"""Without zeros for absent gradients, the backward is traced for each set that may be present."""


add_rule_with(tape.apply_pylayer, as_a_whole, polyfills.apply)
add_rule_with(tape.recompute, as_a_whole, polyfills.recompute)
replace_by(paddle.static.nn.static_pylayer, polyfills.static_pylayer)


@rule(host.Tensor.register_hook)
def _register_hook(ctx: Context, tensor: Any, hook: Any) -> Any:
    """Traces a hook as a node. It sees the gradient of all uses, so it must come before any."""
    if type(tensor) is not SymbolicTensor or tensor.origin or type(hook) is not types.FunctionType:
        return FOLLOW
    operand, nodes, frame = tensors.operand_of(tensor), ctx.builder.block.nodes, ctx.frames[-1]
    is_fresh = operand.value.node in nodes and not any(operand.value in reads(x) for x in nodes)
    keeps_handle = frame.routine.instructions[frame.pc][0] != "pop"
    # It would see these variables as they are at the end of the call.
    stores = {x.argval for x in dis.get_instructions(frame.routine.code) if "STORE" in x.opname}
    is_late = not stores.isdisjoint(hook.__code__.co_freevars)
    if operand.stop_gradient or keeps_handle or is_late or not is_fresh:
        return FOLLOW
    maker = operand.value.node
    if maker and is_control(maker) and operand.value in hooked_values(ctx.builder.block):
        return FOLLOW  # The node would run before the earlier hook.
    # A node would take the leaf's place, and `grad` would miss what the hook returns.
    if (is_leaf := taping.is_leaf(tensor)) or (is_leaf is None and ctx.autograd.leaf_sites):
        return FOLLOW
    is_heeded = not custom_gradient.is_pylayers(operand.value)
    return as_a_whole(ctx, polyfills.register_hook, tensor, hook, is_heeded)


@dataclass
class _CustomGradientCall:
    """One call of a PyLayer, or one hook."""

    function: Any
    outputs: list[Any]  # All that the forward returned.
    slots: list[Any]  # A tensor's operand for each argument that is one, and a list for a list.
    fills_zeros: bool
    taped: list[SymbolicTensor] = field(default_factory=list)  # The outputs that get a gradient.
    results: list[Value] = field(default_factory=list)  # Their values.
    cases: list[Presence] = field(default_factory=list)  # Those still to be traced.
    backwards: list[TracedBackward] = field(default_factory=list)
    params: list[Value] = field(default_factory=list)  # Of the backward that is being traced.
    watch: Any = None

    @property
    def sources(self) -> list[Any]:
        return [x for slot in self.slots for x in (slot if type(slot) is list else [slot])]


def _tensors_in(ctx: Context, items: Any) -> list[SymbolicTensor]:
    is_sequence = issubclass(type(items), list | tuple)
    resolved = [ctx.resolve(item) for item in (is_sequence and members(ctx, items)) or ()]
    if any(issubclass(type(item), host.Tensor) for item in resolved):
        raise Unsupported("autograd-state", "a PyLayer meets a tensor that is not dense")
    return [item for item in resolved if type(item) is SymbolicTensor]


@rule(polyfills.open_application)
def _open_application(
    ctx: Context, outputs: Any, arguments: Any, marks: Any, fills_zeros: Any
) -> int | None:
    function, *arguments = map(ctx.resolve, arguments)
    outputs, slots = [*map(ctx.resolve, outputs)], _slots(ctx, arguments)
    if any(_tensors_in(ctx, output) for output in outputs) or type(fills_zeros) is not bool:
        raise Unsupported("autograd-state", "a PyLayer returns tensors within a nested list")
    if not _tensors_in(ctx, tuple(outputs)):
        raise will_raise("a PyLayer returns no tensor")
    application = _CustomGradientCall(function, outputs, slots, fills_zeros)
    if all(x.stop_gradient for x in application.sources) or not tensors.is_grad_enabled(ctx):
        return None
    _choose_taped(ctx, application, marks)
    application.cases = _cases(len(application.taped), fills_zeros)
    ctx.autograd.handles.append(application)
    return len(ctx.autograd.handles) - 1 if application.taped else None


def _slots(ctx: Context, arguments: list[Any]) -> list[Any]:
    given = _tensors_in(ctx, tuple(arguments))
    slots: list[Any] = []
    for argument in arguments:
        if argument in given:
            slots.append(tensors.operand_of(argument))
        elif inner := _tensors_in(ctx, argument):
            slots.append(list(map(tensors.operand_of, inner)))
    return slots


def _choose_taped(ctx: Context, application: _CustomGradientCall, marks: Any) -> None:
    untaped, not_in_place = (_tensors_in(ctx, marked) for marked in marks)
    for position, output in enumerate(application.outputs):
        if type(output) is not SymbolicTensor or output in untaped:
            continue
        operand = tensors.operand_of(output)
        if output in not_in_place:
            output = SymbolicTensor(
                host.Tensor, Storage(operand, links=ctx.aliases.link(output.storage))
            )
            application.outputs[position] = output
        if output.origin or output in application.taped:
            raise Unsupported("autograd-state", "a PyLayer returns a tensor that it did not make")
        application.taped.append(output)
        application.results.append(operand.value)


def _cases(count: int, fills_zeros: bool) -> list[Presence]:
    if fills_zeros:
        return [(True,) * count]
    if count > _MOST_OPTIONAL_GRADIENTS:
        raise Unsupported("autograd-state", f"a PyLayer has {count} gradients that may be None")
    return list(itertools.product((True, False), repeat=count))[:-1]


@rule(polyfills.open_backward)
def _open_backward(ctx: Context, handle: int) -> Any:
    custom: _CustomGradientCall = ctx.autograd.handles[handle]
    log = ctx.speculation_log
    while custom.cases and log.has("real-call", (custom.function, custom.cases[0])):
        del custom.cases[0]  # It raises.
    if not custom.cases:
        return None
    present = custom.cases[0]
    ctx.autograd.partial_backward = None if all(present) else (custom.function, present)
    custom.params = [Value(result.type) for result in custom.results]
    for tensor, param in zip(custom.taped, custom.params, strict=True):
        taping.move(ctx, tensor, param)
    custom.watch = _EffectDetector(ctx, custom.outputs)
    ctx.autograd.open_backwards.append((len(ctx.frames), whole_calls(ctx)[0]))
    grads: list[Any] = []
    for tensor in _tensors_in(ctx, tuple(custom.outputs)):
        operand = tensors.operand_of(tensor)
        if tensor in custom.taped and present[custom.taped.index(tensor)]:
            custom.params.append(Value(operand.value.type))
            grads.append(
                tensors.new_tensor(replace(operand, value=custom.params[-1], strides=None))
            )
        else:
            grads.append(filled_like(ctx, operand, 0) if custom.fills_zeros else None)
    return tuple(grads)


@rule(polyfills.close_backward)
def _close_backward(ctx: Context, handle: int, grads: Any) -> None:
    custom: _CustomGradientCall = ctx.autograd.handles[handle]
    watch, returned = (
        custom.watch,
        _by_source(ctx, custom, grads if type(grads) is tuple else (grads,)),
    )
    for position, source in enumerate(custom.sources):
        maker = source.value.node
        if (
            returned[position] is None
            and not source.stop_gradient
            and maker
            and maker.op is not leaf
        ):
            returned[position] = filled_like(ctx, source, 0)  # As eager hands the op that made it.
    calls = [x for x in Block(nodes=watch.nodes()).walk() if x.op is call]
    is_random = any(call.is_ordered(x) and not is_collective(x) for x in calls)
    if watch.block is not ctx.builder.block or is_random or watch.has_seen_effects(ctx):
        raise Unsupported("autograd-state", "a backward has effects, or draws random numbers")
    results = {
        position: fitted_gradient(ctx, tensors.operand_of(grad).value, source.value)
        for position, (source, grad) in enumerate(zip(custom.sources, returned, strict=True))
        if grad is not None and not source.stop_gradient
    }
    block = Block(custom.params, watch.nodes(), list(results.values()))
    del watch.block.nodes[watch.start :]
    custom.backwards.append(TracedBackward(custom.cases.pop(0), tuple(results), block))
    ctx.autograd.partial_backward = None
    ctx.autograd.open_backwards.pop()


def _by_source(ctx: Context, custom: _CustomGradientCall, grads: tuple[Any, ...]) -> list[Any]:
    returned: list[Any] = []
    is_right = len(grads) <= len(custom.slots)
    for position, slot in enumerate(custom.slots):
        sources = slot if type(slot) is list else [slot]
        grad = ctx.resolve(grads[position]) if position < len(grads) else None
        if sources[0].stop_gradient:
            is_right &= grad is None
            returned += [None] * len(sources)
        else:
            is_right &= position < len(grads)
            returned += map(ctx.resolve, members(ctx, grad) or ()) if type(slot) is list else [grad]
    are_tensors = all(x is None or type(x) is SymbolicTensor for x in returned)
    if not (is_right and are_tensors and len(returned) == len(custom.sources)):
        raise will_raise("a backward does not return one gradient for each tensor that needs one")
    return returned


@rule(polyfills.close_application)
def _close_application(ctx: Context, handle: int, is_pylayer: bool) -> tuple[Any, ...]:
    custom: _CustomGradientCall = ctx.autograd.handles[handle]
    ctx.builder.location = ctx.user_location()
    sources = [source.value for source in custom.sources]
    values = custom_gradient(
        custom.results, sources, custom.backwards, custom.fills_zeros, is_pylayer
    )
    for tensor, value in zip(custom.taped, values, strict=True):
        if type(custom.function) is types.FunctionType and not is_pylayer:
            ctx.autograd.handles.append(TracedHook(tensor, custom.function, value))
            value = _before_earlier_hooks(ctx.builder.block, value)
        taping.move(ctx, tensor, value)
    return tuple(custom.outputs)


def _before_earlier_hooks(block: Block, value: Value) -> Value:
    """Moves a new hook's node, since the first hook runs first. Gives the tensor's value."""
    new = value.node
    earlier: list[Node] = []
    assert new is not None
    source = new.inputs[0]
    while (node := source.node) and custom_gradient.is_hook(node) and node in block.nodes:
        earlier.insert(0, node)
        source = node.inputs[0]
    if not earlier:
        return value
    new.inputs, earlier[0].inputs = [source, source], [value, value]
    block.nodes[:] = [*(x for x in block.nodes if x not in earlier), *earlier]
    return earlier[-1].output


@rule(polyfills.open_recompute)
def _open_recompute(ctx: Context) -> int:
    ctx.autograd.handles.append(_EffectDetector(ctx))
    return len(ctx.autograd.handles) - 1


@rule(polyfills.close_recompute)
def _close_recompute(ctx: Context, handle: int, repeats_draws: bool) -> None:
    watch = ctx.autograd.handles[handle]
    # Eager has them a second time, in the backward pass.
    if watch.has_seen_effects(ctx) or communicates(watch.nodes()):
        raise Unsupported("autograd-state", "a function under `recompute` has effects")
    calls = (x for x in Block(nodes=watch.nodes()).walk() if x.op is call)
    if not repeats_draws and any(map(call.is_ordered, calls)):
        raise Unsupported("autograd-state", "`recompute` draws new random numbers in its backward")
    for node in watch.nodes():
        node.location = node.location and node.location._replace(is_recomputed=True)


class _EffectDetector:
    """A snapshot to detect side effects by. The polyfill makes it where the code starts."""

    def __init__(self, ctx: Context, roots: Any = ()) -> None:
        heap, self.block = ctx.heap, ctx.builder.block
        self.start, self.counts = len(self.block.nodes), _count_effects(ctx)
        self.journalled = set(heap.journalled)
        reached = heap.reachable([*roots, *ctx.frame_roots(ctx.frames[:-1]), *heap.roots()])
        self.states = [(x, layout.snapshot(x)) for x in reached if heap.is_mutable(x)]

    def has_seen_effects(self, ctx: Context) -> bool:
        new = [x for key, x in ctx.heap.journalled.items() if key not in self.journalled]
        return (
            _count_effects(ctx) != self.counts
            or any(x.fields or x.written or x.removed for x in new)
            or any(x.mirror is not None and _ids(x.mirror) != _ids(x.original) for x in new)
            or any(_ids(*before) != _ids(*layout.snapshot(x)) for x, before in self.states)
            or any(x.op is call and not x.outputs for x in Block(nodes=self.nodes()).walk())
        )

    def nodes(self) -> Any:
        return self.block.nodes[self.start :]


def _count_effects(ctx: Context) -> tuple[int, ...]:
    return len(ctx.effects.events), len(ctx.effects.written_inputs), len(ctx.autograd.gradients)


def _ids(*containers: Any) -> list[int]:
    parts = ([*x, *x.values()] if type(x) is dict else x or () for x in containers)
    return [id(item) for part in parts for item in part]
