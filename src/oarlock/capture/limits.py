"""Ends a trace that is too large, or that a long loop or a recursion is on course to make so.

The work that a loop has left is forecast from the numbers that its tests compare. Iterators are
Python to the tracer, so `while i < n` and the end of a range or a list look alike: two numbers
whose gap closes. Such a gap is a countdown.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.capture.interpreter.flow import NaturalLoop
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
_DEEPEST_TEST = 16  # In frames above the loop's own.
_MANY_TRIPS = 100  # Enough for their mean to stand for those to come.


class Work(NamedTuple):
    calls: float  # Python operations.
    ops: float  # Tensor ops.

    def plus(self, other: Work, times: float = 1) -> Work:
        return Work(self.calls + other.calls * times, self.ops + other.ops * times)

    def minus(self, other: Work) -> Work:
        return self.plus(other, -1)


_NO_WORK = Work(0, 0)


@dataclass(slots=True)
class _Countdown:
    first_trip: int
    first_gap: float
    trip: int
    gap: float

    @property
    def goes_by_ones(self) -> bool:
        return self.first_gap - self.gap == self.trip - self.first_trip

    def trips_left(self, now: int) -> float | None:
        """The trips left. None if the gap stands still, or should have ended the loop already."""
        if self.gap == self.first_gap:
            return None
        pace = (self.trip - self.first_trip) / (self.first_gap - self.gap)
        left = self.gap * pace - (now - self.trip)
        return left if left > -2 else None


@dataclass(slots=True)
class LoopRun:
    """One run of a loop. Its first trip is left out, being often unlike the others."""

    loop: NaturalLoop
    exit_tests: list[range]
    start: Work  # What had been traced before.
    done: Work = _NO_WORK
    trips: int = 0
    _least: Work = _NO_WORK  # That any trip took.
    _countdowns: dict[Hashable, _Countdown | None] = field(default_factory=dict)

    def end_trip(self, traced: Work) -> None:
        done = traced.minus(self.start)
        trip = done.minus(self.done)
        self._least = Work(*map(min, self._least, trip)) if self.trips else trip
        self.done = done
        self.trips += 1

    def note_gap(self, place: Hashable, gap: float) -> None:
        if place not in self._countdowns:
            self._countdowns[place] = _Countdown(self.trips, gap, self.trips, gap)
        elif (known := self._countdowns[place]) and gap <= known.gap:
            known.trip, known.gap = self.trips, gap
        else:
            self._countdowns[place] = None

    def trips_left(self) -> float | None:
        """The trips left, by the countdown that ends first. None if no end is in sight."""
        forecasts = [count.trips_left(self.trips) for count in self._countdowns.values() if count]
        return min((left for left in forecasts if left is not None), default=None)

    def work_per_trip(self) -> Work | None:
        """The expected work of one trip. None while it is too early to tell.

        A few trips can mislead: one layer of a stack may outweigh the rest, a size that doubles
        seems far from its bound, and of several ways out some cannot be foreseen.
        """
        if self.trips >= _MANY_TRIPS:
            return Work(self.done.calls / self.trips, self.done.ops / self.trips)
        is_counted = all(count.goes_by_ones for count in self._countdowns.values() if count)
        return self._least if is_counted and len(self.exit_tests) == 1 and self.trips > 1 else None


class LoopRuns:
    """The loops that are under way."""

    def __init__(self) -> None:
        self._by_depth: dict[int, tuple[int, list[LoopRun]]] = {}  # With the frame's activation.

    def _of(self, frame: Frame, depth: int) -> list[LoopRun]:
        activation, runs = self._by_depth.get(depth, (None, []))
        return runs if activation == frame.activation else []

    def end_trip(self, frames: list[Frame], loop: NaturalLoop, traced: Work) -> LoopRun:
        frame = frames[-1]
        # Any other loop than this one and those around it is over.
        runs = [run for run in self._of(frame, len(frames)) if loop.header in run.loop.body]
        run = next((run for run in runs if run.loop is loop), None)
        if run is None:
            runs.append(run := LoopRun(loop, frame.routine.flow.exit_tests[loop.header], traced))
        else:
            run.end_trip(traced)
        self._by_depth[len(frames)] = frame.activation, runs
        return run

    def note_gap(self, frames: list[Frame], gap: float) -> None:
        """Gives the gap to each loop that is in the middle of a test for its end."""
        for depth in range(len(frames), max(len(frames) - _DEEPEST_TEST, 0), -1):
            frame = frames[depth - 1]
            for run in self._of(frame, depth):
                if any(frame.pc - 1 in test for test in run.exit_tests):
                    run.note_gap(tuple((x.routine, x.pc) for x in frames[depth - 1 :]), gap)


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
