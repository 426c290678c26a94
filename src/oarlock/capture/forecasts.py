"""Foresees how many trips a Python loop has to go, from the numbers that its tests compare.

Iterators are Python to the tracer, so `while i < n` and the end of a range or a list look alike:
two numbers whose gap closes. Such a gap is a countdown.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from oarlock.capture.interpreter.flow import Loop
from oarlock.capture.interpreter.frames import Frame

_DEEPEST_TEST = 16  # In frames above the loop's own.


@dataclass(slots=True)
class _Countdown:
    first_trip: int
    first_gap: float
    trip: int
    gap: float

    def trips_left(self, now: int) -> float | None:
        """None if it stands still, or should have ended the loop already."""
        if self.gap == self.first_gap:
            return None
        pace = (self.trip - self.first_trip) / (self.first_gap - self.gap)
        left = self.gap * pace - (now - self.trip)
        return left if left > -2 else None


@dataclass(slots=True)
class Run:
    """One run of a loop. Its first trip is left out, being often unlike the others."""

    loop: Loop
    exit_tests: list[range]
    calls: int  # How many Python operations and tensor ops had been traced before.
    ops: int
    trips: int = 0
    _countdowns: dict[Hashable, _Countdown | None] = field(default_factory=dict)

    def note_gap(self, place: Hashable, gap: float) -> None:
        if place not in self._countdowns:
            self._countdowns[place] = _Countdown(self.trips, gap, self.trips, gap)
        elif (known := self._countdowns[place]) and gap <= known.gap:
            known.trip, known.gap = self.trips, gap
        else:
            self._countdowns[place] = None

    def trips_left(self) -> float | None:
        """By the countdown that ends first. None if no end is in sight."""
        forecasts = [own.trips_left(self.trips) for own in self._countdowns.values() if own]
        return min((left for left in forecasts if left is not None), default=None)


class Runs:
    """The loops that are under way."""

    def __init__(self) -> None:
        self._by_depth: dict[int, tuple[int, list[Run]]] = {}  # With the frame's activation.

    def _of(self, frame: Frame, depth: int) -> list[Run]:
        activation, runs = self._by_depth.get(depth, (None, []))
        return runs if activation == frame.activation else []

    def end_trip(self, frames: list[Frame], loop: Loop, calls: int, ops: int) -> Run:
        frame = frames[-1]
        # Any other loop than this one and those around it is over.
        runs = [run for run in self._of(frame, len(frames)) if loop.header in run.loop.body]
        run = next((run for run in runs if run.loop is loop), None)
        if run is None:
            runs.append(run := Run(loop, frame.routine.flow.exit_tests[loop.header], calls, ops))
        else:
            run.trips += 1
        self._by_depth[len(frames)] = frame.activation, runs
        return run

    def note_gap(self, frames: list[Frame], gap: float) -> None:
        """Gives the gap to each loop that is in the middle of a test for its end."""
        for depth in range(len(frames), max(len(frames) - _DEEPEST_TEST, 0), -1):
            frame = frames[depth - 1]
            for run in self._of(frame, depth):
                if any(frame.pc - 1 in test for test in run.exit_tests):
                    run.note_gap(tuple((x.routine, x.pc) for x in frames[depth - 1 :]), gap)
