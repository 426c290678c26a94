"""The few places where the Python of an optimizer or a scheduler is not followed."""

from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.rules.backward import refuse_if_left_to_paddle
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import FoldArguments
from oarlock.capture.rules.table import FOLLOW, add_rule, rule
from oarlock.capture.state import dicts, kinds, objects
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicTensor
from oarlock.host import optimizers as host
from oarlock.ops.primitives.elementwise import FLOATS

add_rule(host.end_warm_up, lambda ctx, flag: None)  # `make_state` has done it, once and for all.


@rule(host.optimization_pass)
def _make_state(ctx: Context, optimizer: Any, pairs: Any, /, *_: Any, **__: Any) -> Any:
    """Makes missing accumulators now and for real, so that the first step is like any other."""
    refuse_if_left_to_paddle(ctx)
    group = dicts.entries_of(ctx, pairs) if kinds.is_a(pairs, dict) else None
    params = [pair[0] for pair in members(ctx, group["params"] if group else pairs) or ()]
    are_inputs = all(type(x) is SymbolicTensor and x.origin for x in params)
    if id(optimizer) not in ctx.heap.outside or not are_inputs:
        raise Unsupported("outside-state", "an optimizer or its parameters are made in this call")
    written = ctx.effects.written_inputs
    if any(x.storage in written and x.operand.value.dtype not in FLOATS for x in params):
        raise Unsupported("autograd-state", "a master weight may be due after a write")
    real = [ctx.inputs.real_tensors[x] for x in params if not x.operand.stop_gradient]
    options = {key: x for key, x in (group or {}).items() if kinds.is_constant(x)}
    if host.make_state(optimizer, options | {"params": real} if group else real):
        tables = host.state_tables(optimizer)
        ctx.inputs.is_outdated |= any(id(table) in ctx.heap.outside for table in tables)
    return FOLLOW


@rule(*host.SCHEDULER_STEPS)
def _step_scheduler(ctx: Context, scheduler: Any, epoch: Any = None) -> Any:
    """Steps a copy among the guards, since each branch of a schedule would otherwise be a graph."""
    entry = ctx.heap.outside.get(id(scheduler))
    if entry is None or not host.is_pure(scheduler):
        return FOLLOW
    within = host.schedulers_within(scheduler)
    if any(id(vars(x)) in ctx.heap.journalled for x in within):
        return FOLLOW
    guards, reader, (code, path) = ctx.guards, FoldArguments(ctx, "step"), entry.origin
    try:
        states = host.after_step(scheduler, reader.real(epoch))
    except Unsupported:
        raise
    except Exception:
        return FOLLOW
    stepped = f"{guards.constant(host.after_step)}({code}, {reader.code(epoch)})"
    next_states = guards.read(stepped, f"{path} after a step")
    listed = guards.read(f"{guards.constant(host.schedulers_within)}({code})", path)
    test = f"len({listed.code}) == {len(within)} and {guards.constant(host.is_pure)}({code})"
    guards.require(test, f"{path} is made of the same schedulers")
    for index, (member, state) in enumerate(zip(within, states, strict=True)):
        origin = guards.read(guards.item(listed.code, index), f"scheduler {index} of {path}")
        table = objects.instance_dict(ctx, ctx.inputs.lift(origin, member))
        for name, value in state.items():
            place = guards.item(guards.item(next_states.code, index), name)
            number = guards.read(place, f"the next {name} of {path}")
            dicts.set_item(ctx, table, name, ctx.inputs.lift(number, value, varies=True))
    return None
