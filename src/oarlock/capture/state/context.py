"""The context: all the state of one attempt at tracing a segment."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.guards.guard_set import Guards
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.state.aliasing import Aliases
from oarlock.capture.state.autograd import AutogradState
from oarlock.capture.state.effects import Effects
from oarlock.capture.state.heap import Heap
from oarlock.capture.state.inputs import Inputs, Request
from oarlock.capture.state.sharing import ViewAssumptions
from oarlock.capture.state.speculation import Site, SpeculationLog
from oarlock.capture.state.values import Choice, may_be_absent
from oarlock.graph import Block, Builder, Graph, Location, Value
from oarlock.graph.premises import Premises
from oarlock.ops import primitives as p

if TYPE_CHECKING:
    from oarlock.capture.tracer import Tracer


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


NO_RESULT: Any = object()
"""The result of a rule that has pushed a frame itself."""


class Context:
    """The state of one attempt: its parts, and the path that is being traced."""

    machine: Tracer  # It sets this itself.

    def __init__(self, request: Request, speculation_log: SpeculationLog) -> None:
        self.request, self.speculation_log = request, speculation_log
        self.guards = Guards()
        self.heap = Heap(self.guards)
        self.graph = Graph(request.name)
        self.builder = Builder(self.graph)
        self.facts: dict[Hashable, Any] = {}  # What the forks of this path have settled.
        self.premises: dict[Block, Premises] = {}  # Those that each block was traced under.
        self.calls = 0  # Frames so far.
        self.work = 0  # Kernel calls so far.
        self.inputs = Inputs(request, speculation_log, self.heap, self.graph)
        self.effects = Effects(self.inputs)
        self.autograd = AutogradState(self)
        self.aliases = Aliases(self)
        self.views = ViewAssumptions(self)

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

    def reachable(self, *more: Any) -> Iterator[Any]:
        """All that the traced code can still reach, and all that is reached from `more`."""
        return self.heap.reachable([*more, *self.frame_roots(), *self.heap.roots()])

    def refusal(self) -> Break | None:
        """Why the instruction at hand must not fork, if it must not."""
        return self.speculation_log.reason("no-fork", self.site())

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
