"""Forecasts how much work a Python loop has left, from the numbers that its tests compare.

Iterators are Python to the tracer, so `while i < n` and the end of a range or a list look alike:
two numbers whose gap closes. Such a gap is a countdown.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.capture.interpreter.flow import NaturalLoop
from oarlock.capture.interpreter.frames import Frame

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
