"""Runs a function as a chain of cached segments, and compiles those that are missing."""

from __future__ import annotations

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock import progress
from oarlock.api import logs
from oarlock.api.recompiling import what_changed
from oarlock.api.specs import Call, FunctionSpec
from oarlock.capture.breaks import HARMLESS, Break, ConversionError
from oarlock.capture.interpreter.eager import EagerMachine
from oarlock.capture.interpreter.frames import Position
from oarlock.capture.interpreter.tracebacks import call_while_handling, caller_at, drop_own_frames
from oarlock.capture.rules.output import take_log
from oarlock.capture.segments import ENTRY, Miss, Pause, Point, Trace, trace
from oarlock.capture.state.context import Request
from oarlock.graph import GraphFailure, Location, check_graph, is_checked
from oarlock.host.collectives import Receipt, redeeming
from oarlock.ops.primitives import require
from oarlock.runtime.collector import collecting_rarely
from oarlock.runtime.probes import probes_remembered
from oarlock.runtime.program import Backend, Program, compile_graph
from oarlock.runtime.rehearsal import Rehearsal

MOST_COMPILATIONS = 32
"""Of one segment. Calls that would need more run eagerly."""
MOST_SPARES = 3
MOST_PAUSED_FRAMES = 10_000
"""At all the points of a function. Each path of calls to a break is a point, with its segments."""


class RecompileLimitWarning(UserWarning):
    """A function has been compiled too many times, and further kinds of call run eagerly."""


@dataclass
class Compilation:
    trace: Trace
    program: Program
    cause: str | None  # What changed, unless this is the first of its point.
    location: Location | None  # Of the break that it follows.


@dataclass(eq=False)
class Station:
    """The segments that start at one point."""

    point: Point
    segments: list[Callable[..., Any]] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)  # Of the segments, the oldest first.
    history: dict[str, Any] = field(default_factory=dict)
    is_given_up: bool = False
    # Where a call goes if a graph has guessed a size wrong. There, traces see the real sizes.
    spare: Station | None = None
    depth: int = 0  # In the chain of spares.

    @property
    def location(self) -> Location | None:
        """Of the break that leads here."""
        top = self.point.positions[-1]
        return None if self.point is ENTRY else top.routine.location(top.pc - 1)


class Failed(NamedTuple):
    """What is kept of a graph's failure. The exception itself must not become a `__context__`."""

    receipts: Sequence[Receipt]
    is_fatal: bool  # Eager would kill the process.


class Exit:
    """Where a segment goes on after its break."""

    def __init__(self, positions: tuple[Position, ...]) -> None:
        *outer, top = positions
        self.positions = (*outer, dataclasses.replace(top, depth=top.depth + 1))
        user = next((p for p in reversed(positions) if not p.routine.is_polyfill), top)
        self.caller = caller_at(user.routine, user.scope, user.pc)
        self.has_handler = any(p.routine.instructions[p.pc - 1].handler for p in positions)
        self.exception_slots: list[int] = []  # Where the values say what is being handled.
        end = 0
        for position in positions:
            end += len(position.live_slots) + position.depth + 2
            self.exception_slots.insert(0, end - 2)


class Engine:
    def __init__(
        self, spec: FunctionSpec, backend: Backend, full_graph: bool, freezes: bool = False
    ) -> None:
        function = spec.dygraph_function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._qualified_name: str = getattr(function, "__qualname__", self.name)
        self.spec, self.backend, self.full_graph = spec, backend, full_graph
        self._checks_indices = False
        self._thawed: set[int] | None = set() if freezes else None
        self._lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        self.compilations: list[Compilation] = []
        self.calls: list[Call] = []  # One for each compilation of the entry.
        self.inspected: dict[str, Call] = {}  # What programs were asked for, by form.
        self.fallbacks: list[Break] = []  # Why calls ran eagerly, apart from their breaks.
        self._stations = {ENTRY: Station(ENTRY)}
        self._entry = self._stations[ENTRY]
        self._after: dict[Exit, Station] = {}

    @property
    def has_frozen(self) -> bool:
        return any(compilation.trace.frozen for compilation in self.compilations)

    def thaw(self) -> None:
        """From now on every weight is read at every call."""
        with self._lock:
            self._thawed = None
            if self.has_frozen:
                self.clear()

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run_from(self._entry, (function, args, kwargs, None, None))

    def run_from(self, station: Station, values: tuple[Any, ...]) -> Any:
        while True:
            outcome: Any = None
            compiled = len(self.compilations)
            try:
                for segment in station.segments:
                    outcome = segment(*values)
                    if type(outcome) is not Miss:
                        break
                else:
                    outcome = self._compile_and_run(station, values, outcome)
                if type(outcome) is not Pause:
                    return outcome
            except GraphFailure as failure:
                # The graph has changed nothing, so eager can give its own result or its own error.
                take_log()
                if spare := self._spare(station, failure, compiled < len(self.compilations)):
                    station = spare
                    continue
                self._note(Break("graph-failed", str(failure), failure.location))
                outcome = Failed(failure.receipts, failure.error is not None)
            if type(outcome) is Failed:
                with redeeming(outcome.receipts):
                    return self._run_again(station, values, outcome.is_fatal)
            if outcome.args is not None:
                del values  # What the segment has let go of may now be freed.
                station, values = self._step(outcome)
                continue
            if station.point is ENTRY:
                return values[0](*values[1], **values[2])
            machine = self._run_eagerly(station.point, values, station.is_given_up)
            if not machine.frames:
                return machine.result
            station = self._station(Point(tuple(frame.position for frame in machine.frames)))
            values = tuple(value for frame in machine.frames for value in frame.save())

    def _run_again(self, station: Station, values: tuple[Any, ...], is_fatal: bool) -> Any:
        if is_fatal:
            return self._careful.run_from(self._careful._station(station.point), values)
        if station.point is ENTRY:
            return values[0](*values[1], **values[2])
        return self._run_eagerly(station.point, values, only_callee=False).result

    def _spare(self, station: Station, failure: GraphFailure, is_new: bool) -> Station | None:
        if failure.error or failure.receipts:
            return None
        if station.depth and is_new:  # The real sizes did not help.
            station.depth = MOST_SPARES
        if station.spare is None and station.depth < MOST_SPARES:
            nodes = (node for own in self.compilations for node in own.program.lowered.body.walk())
            if any(x.location == failure.location and (x.op is require or x.binds) for x in nodes):
                station.spare = Station(
                    station.point, history=station.history, depth=station.depth + 1
                )
        return station.spare

    def _station(self, point: Point) -> Station:
        return self._stations.get(point) or self._stations.setdefault(point, Station(point))

    @functools.cached_property
    def _careful(self) -> Engine:
        """Takes over where eager would die of an index, and makes such ops one by one, checked."""
        engine = Engine(self.spec, "paddle", full_graph=False)
        engine._checks_indices = True
        return engine

    def _note(self, cause: Break) -> None:
        if cause not in self.fallbacks and len(self.fallbacks) < MOST_COMPILATIONS:
            self.fallbacks.append(cause)
            logs.note_break(self.name, cause)

    def _step(self, pause: Pause) -> tuple[Station, tuple[Any, ...]]:
        """Makes the call at a break for real."""
        exit, values, function, args, kwargs = pause
        try:
            for slot in exit.exception_slots:
                if values[slot] is not None:
                    result = call_while_handling(values[slot], exit.caller, function, args, kwargs)
                    break
            else:
                result = exit.caller(function, args, kwargs)
        except BaseException as caught:
            result = drop_own_frames(caught)
            if isinstance(caught, MemoryError):
                self._forget_shortage()
            station = self._station(Point(exit.positions, is_raising=True))
            station.is_given_up |= not exit.has_handler
        else:
            station = self._after.get(exit) or self._after.setdefault(
                exit, self._station(Point(exit.positions))
            )
        try:
            return station, (*values[:-2], result, *values[-2:])
        finally:
            del result

    def _forget_shortage(self) -> None:
        """A kernel that was tried while memory was short has left a break that need not be."""
        with self._lock:
            if any(x.trace.stop and x.trace.stop.name == "raises" for x in self.compilations):
                self.clear()

    def _run_eagerly(
        self, point: Point, values: tuple[Any, ...], only_callee: bool
    ) -> EagerMachine:
        machine = EagerMachine(point.frames(values))
        callers = [i for i, frame in enumerate(machine.frames) if not frame.routine.is_library]
        if point.is_raising:
            machine.unwind(machine.frames[-1].stack.pop())
        machine.run(callers[-1] if only_callee and len(callers) > 1 else 0)
        return machine

    def _compile_and_run(self, station: Station, values: tuple[Any, ...], miss: Miss | None) -> Any:
        tried = 0
        while not station.is_given_up:
            with self._lock:  # Another thread may have compiled what this call needs.
                try:
                    if tried == len(station.segments):
                        self._compile(station, values, miss)
                except (RecursionError, MemoryError):  # There may be more room the next time.
                    break
                fresh = station.segments[: len(station.segments) - tried]
            tried += len(fresh)
            for segment in fresh:
                outcome = segment(*values)
                if type(outcome) is not Miss:
                    return outcome
                miss = outcome
        return Pause(None)

    def _compile(self, station: Station, values: tuple[Any, ...], miss: Miss | None) -> None:
        change = "a size that depends on data" if station.depth else None
        if miss:
            change = what_changed(station.traces, values) or f"this guard failed: {miss.guard}"
        if len(station.segments) >= MOST_COMPILATIONS:
            self._give_up_recompiling(station, f"{miss and miss.guard} ({change})")
            return
        if sum(len(point.positions) for point in list(self._stations)) > MOST_PAUSED_FRAMES:
            reason = f"the paths of calls to its breaks have over {MOST_PAUSED_FRAMES:,} frames"
            self._note(Break("too-large", reason, station.location))
            self._give_up_for_size(station)
            return
        is_entry = station.point is ENTRY
        free_axes = self.spec.free_axes(*values[1:3]) if is_entry else {}
        request = Request(
            station.history,
            free_axes,
            self.spec.positional_names * is_entry,
            self.name,
            self._checks_indices,
            thawed=self._thawed,
        )
        try:
            with progress.compiling(f"`{self.name}`"), collecting_rarely():
                with probes_remembered(self._qualified_name):
                    traced = _trace(station, values, request)
                is_strict = self.full_graph and not station.depth
                if traced.stop and is_strict and traced.stop.name not in HARMLESS:
                    raise ConversionError(traced.stop)
                if is_checked():
                    check_graph(traced.graph)
                program = self._program(traced)
                segment = self._segment(traced, program)
        except (ConversionError, RecursionError, MemoryError):
            raise
        except Exception as error:
            cause = Break("internal-error", f"compiling raised {error!r}", None)
            if is_checked() or self.full_graph:
                raise ConversionError(cause) from error
            station.is_given_up = True
            self._note(cause)
            warnings.warn(f"`{self.name}` runs eagerly: {cause}", RuntimeWarning, stacklevel=2)
            return
        compilation = Compilation(traced, program, change, station.location)
        station.traces.append(traced)
        self.compilations.append(compilation)
        if is_entry:
            self.calls.append(Call(values[1][self.spec.is_method :], values[2]))
        station.segments = [segment, *station.segments]  # The newest is the most general.
        if traced.stop and traced.stop.name == "too-large" and not is_entry:
            self._give_up_for_size(station)
        logs.note_compilation(self.name, traced, compilation.cause)

    # `explain` and `verify` override these two and `_compile`, to watch a call.
    def _program(self, traced: Trace) -> Program:
        frozen = {position: weight() for position, weight in traced.frozen.items()}
        return compile_graph(traced.graph, self.backend, frozen)

    def _segment(self, traced: Trace, program: Program) -> Callable[..., Any]:
        exit = traced.resumes_at and Exit(traced.resumes_at)
        return traced.link(program.run, exit, is_native=self.backend == "native")

    def _give_up_for_size(self, station: Station) -> None:
        """Later calls are CPython's from their start, since the interpreter is far slower."""
        station.is_given_up = self._entry.is_given_up = True
        self._entry.segments = []

    def _give_up_recompiling(self, station: Station, guard: str) -> None:
        station.is_given_up = True
        reason = f"after {MOST_COMPILATIONS} compilations this guard still fails: {guard}"
        is_first = all(cause.name != "recompile-limit" for cause in self.fallbacks)
        self._note(cause := Break("recompile-limit", reason, station.location))
        if is_first:
            warnings.warn(
                f"`{self.name}` runs eagerly: {cause}", RecompileLimitWarning, stacklevel=2
            )


def _trace(station: Station, values: tuple[Any, ...], request: Request) -> Trace:
    traced = trace(station.point, values, request, Rehearsal if station.depth else None)
    if station.depth or not traced.stop or traced.stop.name != "raises":
        return traced
    # A kernel may have refused no more than the sizes or elements that were made up for it.
    rehearsed = trace(station.point, values, request, Rehearsal)
    return traced if rehearsed.stop == traced.stop else rehearsed
