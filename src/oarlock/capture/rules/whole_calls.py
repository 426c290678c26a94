"""Calls that cannot be resumed half way: a break within one makes all of it a real call."""

from typing import Any

from oarlock.capture.breaks import Break
from oarlock.capture.interpreter.frames import Frame, routine_of
from oarlock.capture.polyfills import autograd as polyfills
from oarlock.capture.state.context import Context, Refused, TailCall
from oarlock.host import optimizers

_ALL_OR_NOTHING = [
    routine_of(f.__code__) for f in (polyfills.apply, polyfills.register_hook, polyfills.recompute)
]


def as_a_whole(ctx: Context, polyfill: Any, /, *args: Any, **kwargs: Any) -> TailCall:
    """Goes on in the polyfill, unless an earlier trace met a break within this call."""
    site = routine_of(polyfill.__code__), ctx.calls
    if cause := ctx.speculation_log.reason("real-call", site):
        raise Refused(cause)
    return TailCall(polyfill, args, kwargs)


def _is_all_or_nothing(frame: Frame) -> bool:
    """Whether a frame is one of those polyfills, or a step that would break at each parameter."""
    module, routine = str(frame.scope.globals.get("__name__")), frame.routine
    return routine in _ALL_OR_NOTHING or optimizers.is_step(module, routine.code.co_name)


def whole_calls(ctx: Context) -> list[Any]:
    """The whole calls in progress, outermost first, as sites of the speculation log."""
    return [(f.routine, f.entry[0]) for f in ctx.frames if f.entry and _is_all_or_nothing(f)]


def leave_whole_call(ctx: Context, cause: Break) -> None:
    """Restarts, to run eagerly the whole call that the break lies in."""
    if not (calls := whole_calls(ctx)):
        return
    case = ctx.autograd.partial_backward
    site = case if case and cause.name == "raises" else calls[0]
    ctx.speculation_log.restart("real-call", site, reason=cause)


def run_callers_eagerly(ctx: Context, cause: Break) -> None:
    """Restarts, to run eagerly the outermost call that began in this segment."""
    for frame in ctx.frames:
        if frame.entry and not frame.routine.is_polyfill:
            ctx.speculation_log.restart("real-call", (frame.routine, frame.entry[0]), reason=cause)
