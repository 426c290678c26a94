"""The compiled segments of a function: how one is added, and when to stop adding them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock import locks, progress
from oarlock.api import hints, logs
from oarlock.api.observer import Observer
from oarlock.api.recompiling import what_changed
from oarlock.api.specs import CallStructure, FunctionSpec
from oarlock.artifact import disk_cache
from oarlock.capture.breaks import HARMLESS, Break, ConversionError
from oarlock.capture.interpreter.frames import Position
from oarlock.capture.interpreter.tracebacks import caller_at
from oarlock.capture.privacy import tests_values_of
from oarlock.capture.segments import ENTRY, Miss, ResumePoint, Trace, trace
from oarlock.capture.state.inputs import Request
from oarlock.graph import Location, check_graph, is_checked
from oarlock.ops.execution import calls_watched
from oarlock.runtime import Backend, Program, compile_graph
from oarlock.runtime.collector import collecting_rarely
from oarlock.runtime.graph_cache import load_probes

MOST_COMPILATIONS = 32
"""The limit for one segment. Calls that would need more run eagerly."""
MOST_RESPECIALIZATIONS = 3
MOST_PAUSED_FRAMES = 10_000
"""The limit over all resume points of a function. Each path of calls to a break is such a point."""


class RecompileLimitWarning(UserWarning):
    """A function has been compiled too many times, and further kinds of call run eagerly."""


@dataclass
class Compilation:
    trace: Trace
    program: Program
    cause: str | None  # What changed, unless this is the first of its point.
    location: Location | None  # Of the break that it follows.


@dataclass(eq=False)
class CacheEntry:
    """The cache entry of one resume point: the segments that start there."""

    point: ResumePoint
    segments: list[Callable[..., Any]] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)  # Of the segments, the oldest first.
    history: dict[str, Any] = field(default_factory=dict)
    is_given_up: bool = False
    # Where a call goes if a graph has guessed a size wrong. There, traces see the real sizes.
    respecialization: CacheEntry | None = None
    depth: int = 0  # In the chain of respecializations.

    @property
    def is_respecialization(self) -> bool:
        return self.depth > 0

    @property
    def location(self) -> Location | None:
        """Of the break that leads here."""
        top = self.point.positions[-1]
        return None if self.point is ENTRY else top.routine.location(top.pc - 1)


class Exit:
    """All that is known of a break before it is reached, so that a call need not work it out."""

    def __init__(self, positions: tuple[Position, ...]) -> None:
        *outer, top = positions
        # The result of the real call will be on the stack.
        self.positions = (*outer, replace(top, depth=top.depth + 1))
        user = next((p for p in reversed(positions) if not p.routine.is_polyfill), top)
        self.caller = caller_at(user.routine, user.scope, user.pc)
        self.has_handler = any(p.routine.instructions[p.pc - 1].handler for p in positions)
        self.exception_slots: list[int] = []  # Where the values say what is being handled.
        end = 0
        for position in positions:
            end += len(position.live_slots) + position.depth + 2
            self.exception_slots.insert(0, end - 2)


class SegmentCache:
    """A function's compiled segments."""

    def __init__(
        self, spec: FunctionSpec, backend: Backend, full_graph: bool, freezes: bool = False
    ) -> None:
        function = spec.dygraph_function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._qualified_name: str = getattr(function, "__qualname__", self.name)
        self.spec, self.backend, self.full_graph = spec, backend, full_graph
        self.observer = Observer()
        self._checks_indices = False
        self._thawed: set[int] | None = set() if freezes else None
        self._lock = locks.ForkSafeLock()
        self.clear()

    def clear(self) -> None:
        self.compilations: list[Compilation] = []
        self.calls: list[CallStructure] = []  # One for each compilation of the entry.
        self.inspected: dict[str, CallStructure] = {}  # What programs were asked for, by form.
        self.fallbacks: list[Break] = []  # Why calls ran eagerly, apart from their breaks.
        self._entries = {ENTRY: CacheEntry(ENTRY)}
        self._entry = self._entries[ENTRY]
        self._after: dict[Exit, CacheEntry] = {}

    @property
    def has_frozen(self) -> bool:
        return any(compilation.trace.frozen for compilation in self.compilations)

    @property
    def may_freeze(self) -> bool:
        return self._thawed is not None

    def thaw(self) -> None:
        """Unfreezes the weights: from now on each is read at every call."""
        with self._lock:
            if self.has_frozen:
                self.clear()
            self._thawed = None

    def _entry_at(self, point: ResumePoint) -> CacheEntry:
        return self._entries.get(point) or self._entries.setdefault(point, CacheEntry(point))

    def _note(self, cause: Break) -> None:
        if cause not in self.fallbacks and len(self.fallbacks) < MOST_COMPILATIONS:
            self.fallbacks.append(cause)
            logs.note_break(self.name, cause)
        self.observer.see_fallback(cause)

    def _forget_shortage(self) -> None:
        """Drops needless breaks, left by kernels that were tried while memory was short."""
        with self._lock:
            if any(x.trace.stop and x.trace.stop.name == "raises" for x in self.compilations):
                self.clear()

    def _compile(self, entry: CacheEntry, values: tuple[Any, ...], miss: Miss | None) -> None:
        """Adds a segment for these values to the cache entry, or else gives the entry up."""
        change = "a size that depends on data" if entry.is_respecialization else None
        if miss:
            change = what_changed(entry.traces, values) or f"this guard failed: {miss.guard}"
        if len(entry.segments) >= MOST_COMPILATIONS:
            self._give_up_recompiling(entry, f"{miss and miss.guard} ({change})")
        elif sum(len(point.positions) for point in list(self._entries)) > MOST_PAUSED_FRAMES:
            reason = f"the paths of calls to its breaks have over {MOST_PAUSED_FRAMES:,} frames"
            self._note(Break("too-large", reason, entry.location))
            self._give_up_for_size(entry)
        else:
            self._add_segment(entry, values, change)

    def _add_segment(self, entry: CacheEntry, values: tuple[Any, ...], change: str | None) -> None:
        request = self._request(entry, values)
        try:
            with progress.compiling(f"`{self.name}`"), collecting_rarely():
                store_probes = load_probes(self._qualified_name)
                traced = self._checked_trace(entry, values, request)
                # After a break any variable may be derived from an argument.
                arguments = traced.parameters[entry.point is ENTRY :]
                with disk_cache.writing(not tests_values_of(traced.guards, arguments)):
                    store_probes()
                    program = self._program(traced)
                segment = self._segment(traced, program)
        except (ConversionError, RecursionError, MemoryError):
            raise
        except Exception as error:
            self._give_up_for_fault(entry, error)
            return
        entry.traces.append(traced)
        self.compilations.append(Compilation(traced, program, change, entry.location))
        if entry.point is ENTRY:
            self.calls.append(CallStructure(values[1][self.spec.is_method :], values[2]))
        entry.segments = [segment, *entry.segments]  # The newest is the most general.
        is_too_large = traced.stop and traced.stop.name == "too-large" and not traced.resumes_at
        if is_too_large and entry.point is not ENTRY:
            self._give_up_for_size(entry)
        logs.note_compilation(self.name, traced, change)

    def _request(self, entry: CacheEntry, values: tuple[Any, ...]) -> Request:
        is_entry = entry.point is ENTRY
        return Request(
            entry.history,
            self.spec.free_axes(*values[1:3]) if is_entry else {},
            self.spec.positional_names if is_entry else (),
            self.name,
            self._checks_indices,
            thawed=self._thawed,
        )

    def _checked_trace(self, entry: CacheEntry, values: tuple[Any, ...], request: Request) -> Trace:
        traced = _trace(entry, values, request)
        is_strict = self.full_graph and not entry.is_respecialization
        if traced.stop and is_strict and traced.stop.name not in HARMLESS:
            raise ConversionError(traced.stop)
        if is_checked():
            check_graph(traced.graph)
        return traced

    def _program(self, traced: Trace) -> Program:
        frozen = {position: weight() for position, weight in traced.frozen.items()}
        with calls_watched(self.observer.wrap_call):
            return compile_graph(traced.graph, self.backend, frozen)

    def _segment(self, traced: Trace, program: Program) -> Callable[..., Any]:
        exit = traced.resumes_at and Exit(traced.resumes_at)
        run = self.observer.wrap_graph(traced.graph, program.run)
        segment = traced.link(run, exit, is_native=self.backend == "native")
        return self.observer.wrap_segment(traced, segment)

    def _give_up_for_fault(self, entry: CacheEntry, error: Exception) -> None:
        cause = Break("internal-error", f"compiling raised {error!r}", None)
        if is_checked() or self.full_graph:
            raise ConversionError(cause) from error
        entry.is_given_up = True
        self._note(cause)
        warnings.warn(f"`{self.name}` runs eagerly: {cause}", RuntimeWarning, stacklevel=2)

    def _give_up_for_size(self, entry: CacheEntry) -> None:
        """Leaves later calls to CPython from their start, since the interpreter is far slower."""
        entry.is_given_up = self._entry.is_given_up = True
        self._entry.segments = []

    def _give_up_recompiling(self, entry: CacheEntry, guard: str) -> None:
        entry.is_given_up = True
        reason = f"after {MOST_COMPILATIONS} compilations this guard still fails: {guard}"
        is_first = all(cause.name != "recompile-limit" for cause in self.fallbacks)
        self._note(cause := Break("recompile-limit", reason, entry.location))
        if is_first:
            warnings.warn(
                f"`{self.name}` runs eagerly: {cause}", RecompileLimitWarning, stacklevel=2
            )


def _trace(entry: CacheEntry, values: tuple[Any, ...], request: Request) -> Trace:
    def attempt(candidate: hints.Candidate) -> hints.Attempt[Trace]:
        traced = trace(entry.point, values, replace(request, hint_oracle=candidate.oracle))
        raises = traced.stop and traced.stop.name == "raises"
        return hints.Attempt(candidate, traced, traced.stop if raises else None)

    return hints.search(hints.for_call(entry.is_respecialization), attempt)[0].outcome
