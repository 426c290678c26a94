"""The context: all the state of one attempt at tracing a segment."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.guards.guard_set import Guards
from oarlock.capture.interpreter.frames import Frame, Routine
from oarlock.capture.state.heap import Heap
from oarlock.capture.state.provenance import ProvenanceTable
from oarlock.capture.state.values import Choice, Origin, Storage, SymbolicTensor, may_be_absent
from oarlock.graph import Block, Builder, Graph, Location, Symbol, Value
from oarlock.graph.premises import Premises
from oarlock.ops import primitives as p
from oarlock.ops.operands import Operand

Site = tuple[tuple[Routine, int], ...]
"""An instruction, with the calls that lead to it."""


@dataclass
class SpeculationLog:
    """What earlier attempts learned. Tracing has no effects, so it can simply restart."""

    unforked: dict[Site, Break] = field(default_factory=dict)  # Tests that must not fork.
    loops: dict[Site, int | None] = field(default_factory=dict)  # Trips to peel; None unrolls.
    loop_failures: dict[Site, Break] = field(default_factory=dict)
    real_calls: dict[Hashable, Break] = field(default_factory=dict)  # Callees to run as a whole.
    raising_kernels: set[str] = field(default_factory=set)  # Those that refused their arguments.
    linked_reshapes: set[Site] = field(default_factory=set)  # See `state.sharing`.
    real_leaves: set[Site] = field(default_factory=set)  # See `rebuilding.standing`.
    cache_misses: list[tuple[Any, Any]] = field(default_factory=list)  # Tables and keys.
    restarts: int = 0
    needs_provenance: bool = False  # See `state.provenance`.
    counts_trips: bool = False  # Provenance has to tell the trips of a loop apart.
    ids_escape: bool = False
    inputs_overlap: bool = False
    writes_arrays: bool = False  # A write to a NumPy array is a break. See `rules.arrays`.
    enables_gradients: bool = False  # The code turns on the grad mode that its caller had off.

    def avoid(self, site: Site, cause: Break) -> None:
        """Logs that the test at this site must not fork, or that its loop is to be unrolled."""
        if site in self.loops:
            self.loops[site], self.loop_failures[site] = None, cause
        else:
            self.unforked[site] = cause


@dataclass(frozen=True)
class Request:
    """The options of a trace, which its caller gives besides the frames."""

    history: dict[str, Any]  # What was found at each origin before. Tracing adds to it.
    free_axes: Mapping[int, frozenset[int]] = field(default_factory=dict)  # By `id` of a tensor.
    argument_names: tuple[str, ...] = ()
    name: str = "main"
    checks_indices: bool = False  # Kernels that a bad index would kill the process in are breaks.
    sizes_are_free: bool = False  # No guard may fix a symbolic size: the graph has to serve all.
    least_size: int = 1  # Of a free axis. A compiled call with an empty one gets another graph.
    enters_loops: bool = False  # The graph may fail where an empty input would skip a loop.
    fills_caches: bool = False  # The same for an `if`, such as one that builds a table.
    thawed: set[int] | None = None  # If given, weights are frozen unless their `id` is in it.


class Restart(Exception):
    """Restarts the trace: a new entry of the speculation log changes what was traced before."""


class Fork(Exception):
    """The call at hand depends on `flag`. It is made again on two paths that know the answer."""

    def __init__(self, flag: Value, subject: Hashable, answers: tuple[Any, Any]) -> None:
        self.flag, self.subject, self.answers = flag, subject, answers


@dataclass(slots=True)  # Not frozen, which would take three times as long to make.
class TailCall:
    """A tail call: the result of a rule is that of this call."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def tail(function: Any, /, *args: Any, **kwargs: Any) -> TailCall:
    return TailCall(function, args, kwargs)


UNCHANGED = "unchanged"
NO_RESULT: Any = object()
"""The result of a rule that has pushed a frame itself."""


class Context:
    def __init__(self, request: Request, speculation_log: SpeculationLog) -> None:
        self.request, self.speculation_log = request, speculation_log
        self.guards = Guards()
        self.heap = Heap(self.guards)
        self.graph = Graph(request.name)
        self.builder = Builder(self.graph)
        self.machine: Any = None
        self.facts: dict[Hashable, Any] = {}  # What the forks of this path have settled.
        self.premises: dict[Block, Premises] = {}  # Those that each block was traced under.
        self.calls = 0  # Frames so far.
        self.work = 0  # Kernel calls so far.
        self.open_loops = self.forks = 0

        # What has been read from outside
        self.lifted: dict[str, Any] = {}  # By the code of an origin.
        self.input_codes: list[str] = []  # An expression for each input of the graph.
        self.input_tensors: dict[int, tuple[Any, SymbolicTensor]] = {}  # By `id` of the real one.
        self.real_tensors: dict[SymbolicTensor, Any] = {}  # The same, the other way round.
        self.number_inputs: dict[Hashable, Value] = {}
        self.symbol_origins: dict[Symbol, Callable[[], Origin]] = {}
        self.lookups: dict[tuple[int, str], Any] = {}  # Attributes of classes, by `id` and name.
        self.folds: collections.Counter[str] = collections.Counter()  # Calls that guards repeat.
        self.is_outdated = False  # It has read what has since been changed for real.

        # Effects, besides the journal
        self.written_inputs: dict[Storage, Operand] = {}  # With their first contents.
        self.versioned_inputs: set[Storage] = set()  # Written in a way that the tape notices.
        self.modes: dict[str, Any] = {"grad": UNCHANGED}  # Global settings.
        self.heap.anchors.append(self.modes)
        self.events: list[Any] = []  # Calls to make once the graph has run: prints and warnings.
        self.logs_in_graph = False

        # Gradients
        self.started_inputs: list[Storage] = []  # Those given `stop_gradient = False`.
        self.leaves: list[SymbolicTensor] = []  # Other tensors that were given it.
        self.leaf_sites: dict[Value, Site] = {}  # Where each of those became a leaf.
        self.gradients: dict[SymbolicTensor, list[Any]] = {}  # See `state.gradients`.
        self.original_gradients: dict[SymbolicTensor, SymbolicTensor] = {}
        self.gradient_values: set[Value] = set()  # What has been the `grad` of a leaf.
        self.has_run_backward = False
        self.freed_values: set[Value] = set()  # What `backward` has gone through, on any path.
        self.handles: list[Any] = []  # What rules hand to polyfills, which know it by position.
        self.partial_backward: Hashable = None  # A backward being traced without some gradients.
        self.open_backwards: list[tuple[int, Hashable]] = []  # The depth and the call of each.
        self.late_reads: dict[tuple[int, Any], Any] = {}  # See `state.late_reads`.

        # Which tensor is which. See `state.aliasing`.
        self.linked: set[Storage] = set()  # Those that something has among its links.
        self.link_sites: dict[Storage, Site] = {}  # The fork or loop that each linked one is from.
        self.merged_from: dict[SymbolicTensor, frozenset[SymbolicTensor]] = {}
        self.provenance = ProvenanceTable(speculation_log.needs_provenance)
        self.made_contiguous: list[Storage] = []  # The inputs that `contiguous` moves.
        self.view_assumptions: dict[Storage, list[Any]] = {}  # See `state.sharing`.
        self.asked_views: dict[Hashable, Any] = {}  # The chains that it has guarded, by `id`.
        self.traced_ids: set[int] = set()  # What `id` gave for the trace's own objects.
        self.has_dynamic_lists = False

        # How large ints may be. See `state.overflow`.
        self.magnitudes: dict[Symbol, int] = {}  # Known bounds on absolute values.
        self.shapes: set[frozenset[Symbol]] = set()  # The symbols of each shape that was read.
        self.has_wide_ints = False  # Any other symbol may be near the limit of an int64.

        self.varying_views: list[Any] = []  # The arrays of which the guards take a view.
        self.set_histories: dict[int, tuple[Any, Any]] = {}  # See `state.set_order`.
        self.finalizable: list[Any] = []  # See `state.lifetimes`.

    @property
    def frames(self) -> list[Frame]:
        return self.machine.frames

    def site(self) -> Site:
        return tuple((frame.routine, frame.pc) for frame in self.frames)

    def user_location(self) -> Location | None:
        """The innermost line of the user's, or else the innermost of a library."""
        fallback = None
        for frame in reversed(self.frames):
            if not frame.routine.is_library:
                return frame.location
            if fallback is None and not frame.routine.is_polyfill:
                fallback = frame.location
        return fallback

    def frame_roots(self, frames: list[Frame] | None = None) -> list[Any]:
        return [value for frame in frames or self.frames for value in frame.save()]

    def refusal(self) -> Break | None:
        """Why the instruction at hand must not fork, if it must not."""
        return (
            self.speculation_log.unforked.get(self.site())
            if self.speculation_log.unforked
            else None
        )

    def fork(self, flag: Callable[[], Value], subject: Hashable, *answers: Any) -> Exception:
        if refusal := self.refusal():
            return Refused(refusal)
        self.builder.location = self.user_location()
        return Fork(flag(), subject, (answers[0], answers[1]))

    def narrowed(self, choice: Choice) -> Any:
        """The option, if this path has already settled it."""
        possible = self.facts.get(choice.index, ())
        return choice.options[possible[0]] if len(possible) == 1 else choice

    def resolve(self, value: Any) -> Any:
        """The option that a choice stands for on this path."""
        if type(value) is not Choice:
            return value
        first, *others = self.facts.get(value.index) or range(len(value.options))
        if not others:
            return value.options[first]
        raise self.fork(lambda: p.equal(value.index, first), value.index, (first,), tuple(others))

    def present(self, value: Any) -> Any:
        """Settles whether there is a value at all, and leaves any other choice open."""
        return self.resolve(value) if may_be_absent(value) else value

    def release(self) -> None:
        self.heap.release()
        vars(self).clear()


class Refused(Unsupported):
    """A test on a tensor is a break, because of something that was met behind it."""

    def __init__(self, cause: Break) -> None:
        super().__init__(cause.name, cause.reason)
        self.cause = cause
