"""Ends a trace that is too large, or that a long loop or a recursion is on course to make so."""

import operator
import sys
from typing import Any

from oarlock.capture.forecasts import LoopRun, LoopRuns, Work
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.state import numbers
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicScalar

MOST_CALLS = 3_000_000
MOST_OPS = 100_000
MOST_BLIND_TRIPS = 10_000  # Of a loop with no end in sight.
MOST_IDLE_RECURSIONS = 30_000  # Calls under a recursion that has made no tensor op.
MOST_FRAMES = 10_000

_CALLS_A_LOOK = 1024
_EVIDENCE = 0.03  # Of a limit. A loop that has used less may well be about to break.
_TESTS = {id(getattr(operator, name)) for name in ("lt", "le", "eq", "ne", "gt", "ge", "truth")}


class TooLarge(Exception):
    """The trace has passed one of the limits, or would."""


class Limits:
    def __init__(self, ctx: Context) -> None:
        self.ctx, self.calls, self.forks = ctx, 0, 0
        self._runs = LoopRuns()

    @property
    def _traced(self) -> Work:
        return Work(self.calls, self.ctx.work)

    def count_call(self, frames: list[Frame], function: Any, args: tuple[Any, ...]) -> None:
        self.calls += 1
        if self.calls % _CALLS_A_LOOK == 0:
            self._check_depth(frames)
        if self.calls > MOST_CALLS or self.ctx.work > MOST_OPS:
            raise TooLarge(f"the code takes more than {_nearest_limit(self._traced)}")
        if id(function) in _TESTS and (gap := self._gap(*args[:2])) is not None:
            self._runs.note_gap(frames, gap)

    def count_jump_back(self, frames: list[Frame], source: int) -> LoopRun | None:
        """Counts a back edge of the top frame from instruction `source`, which may end a trip."""
        loop = frames[-1].routine.flow.loops.get(frames[-1].pc)
        if loop is None or source not in loop.body:
            return None
        run = self._runs.end_trip(frames, loop, self._traced)
        self._check_loop(run)
        return run

    def _gap(self, a: Any = None, b: Any = 0) -> float | None:
        a, b = self._number(a), self._number(b)
        return None if a is None or b is None else abs(a - b)

    def _number(self, value: Any) -> float | None:
        if type(value) is SymbolicScalar and numbers.is_early(self.ctx, value):
            value = value.hint
        return value if type(value) in (int, float) and abs(value) < 2**63 else None

    def _check_loop(self, run: LoopRun) -> None:
        if run.trips < MOST_BLIND_TRIPS and _share(run.done) < _EVIDENCE:
            return
        if (left := run.trips_left()) is None:
            if run.trips >= MOST_BLIND_TRIPS:
                raise TooLarge(f"a loop has made {MOST_BLIND_TRIPS:,} trips, with no end in sight")
        elif (trip := run.work_per_trip()) and _share(total := self._traced.plus(trip, left)) > 1:
            limit = _nearest_limit(total)
            raise TooLarge(f"a loop with {left:.0f} trips to go would take more than {limit}")

    def _check_depth(self, frames: list[Frame]) -> None:
        real = [frame for frame in frames if not frame.routine.is_polyfill]
        for count, most in ((len(real), sys.getrecursionlimit()), (len(frames), MOST_FRAMES)):
            if count > most:
                raise TooLarge(f"calls are nested more than {most:,} deep")
        outermost: dict[Any, Frame] = {}
        for frame in real:
            first = outermost.setdefault(frame.routine, frame)
            if first is not frame and first.entry and not frame.routine.is_library:
                calls, ops = first.entry
                if ops == self.ctx.work and self.ctx.calls - calls > MOST_IDLE_RECURSIONS:
                    made = f"{MOST_IDLE_RECURSIONS:,} calls"
                    raise TooLarge(f"a recursion has made {made}, and no tensor op")


def _share(work: Work) -> float:
    """The fraction that the work uses of its nearest limit."""
    return max(work.calls / MOST_CALLS, work.ops / MOST_OPS)


def _nearest_limit(work: Work) -> str:
    if work.ops / MOST_OPS > work.calls / MOST_CALLS:
        return f"{MOST_OPS:,} tensor ops"
    return f"{MOST_CALLS:,} Python operations"
