"""The methods of a process group, and the reducer of `DataParallel`."""

from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.interpreter.tracebacks import caller_at
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.table import add_rule_with, rule
from oarlock.capture.state import tensors
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.values import SymbolicTensor
from oarlock.host import collectives


def _collective(ctx: Context, method: str, group: Any, /, *args: Any, **kwargs: Any) -> TailCall:
    entry = ctx.heap.outside.get(id(group))
    if entry is None or type(group) is not collectives.GlooGroup:
        raise Unsupported("unsupported-op", f"`{method}` is on a group that is not gloo's")
    position = collectives.WRITTEN[method]
    if position is not None and position >= len(args):
        raise Unsupported("unsupported-op", f"`{method}` is given its tensor by name")
    kernel = collectives.collective(ctx.inputs.pin(entry.origin, group), method)
    tensors.call_kernel(ctx, kernel, *args, **kwargs)
    return tail(collectives.FinishedTask)


for _method, _function in (*collectives.METHODS.items(), *collectives.STAND_INS.items()):
    add_rule_with(_function, _collective, _method)


@rule(collectives.prepare_reducer)
def _prepare_reducer(ctx: Context, reducer: Any, outputs: Any, /) -> None:
    """Defers the reducer's setup, which reads the tape, until the graph has run."""
    resolved = [ctx.resolve(output) for output in members(ctx, outputs) or ()]
    if not all(type(output) is SymbolicTensor for output in resolved):
        raise will_raise("`DataParallel` is given a result that is not dense")
    if ctx.heap.is_forked:
        raise Unsupported("outside-state", "`DataParallel` is called on some paths only")
    if not ctx.request.sizes_are_free:
        frame = ctx.frames[-1]
        caller = caller_at(frame.routine, frame.scope, frame.pc)
        ctx.effects.events.append((caller, collectives.prepare_reducer, (reducer, resolved), {}))
