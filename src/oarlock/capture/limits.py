"""Ends a trace that is too large, or that a long loop is on course to make so."""

from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.polyfills.iterators import RangeIterator
from oarlock.capture.state.context import Context

MOST_CALLS = 3_000_000
MOST_OPS = 100_000
MOST_FRAMES = 10_000

_CALLS_A_LOOK = 1024
_EVIDENCE = 0.03  # Of a limit. A loop that has used less may well be about to break.


class TooLarge(Exception):
    """The trace has passed one of the limits, or would."""


class Limits:
    def __init__(self, ctx: Context) -> None:
        self.ctx, self.calls = ctx, 0
        self._first_seen: dict[int, tuple[RangeIterator, int, int, int]] = {}

    def count_call(self, frames: list[Frame]) -> None:
        self.calls += 1
        if self.calls > MOST_CALLS or self.ctx.work > MOST_OPS or len(frames) > MOST_FRAMES:
            raise _too_large("the code takes")
        if self.calls % _CALLS_A_LOOK == 0:
            for value in (value for frame in frames for value in frame.stack):
                if type(value) is RangeIterator and type(value.left) is int:
                    self._forecast(value)

    def _forecast(self, loop: RangeIterator) -> None:
        now = loop, loop.left, self.calls, self.ctx.work
        _, left, calls, ops = self._first_seen.setdefault(id(loop), now)
        used = max((self.calls - calls) / MOST_CALLS, (self.ctx.work - ops) / MOST_OPS)
        trips = left - loop.left
        # A few trips say little of the others.
        if used > _EVIDENCE and trips >= 100 and left > 2 * trips / used:
            raise _too_large(f"a loop with {loop.left} trips to go would take")


def _too_large(subject: str) -> TooLarge:
    limits = f"{MOST_OPS} tensor ops, {MOST_CALLS} Python operations or {MOST_FRAMES} frames"
    return TooLarge(f"unrolling {subject} more than {limits}")
