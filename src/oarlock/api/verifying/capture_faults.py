"""Finds the op that capture got wrong: the first whose eager result the graphs never computed."""

import collections
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.api.verifying.code_faults import Culprit, Listener, op_name
from oarlock.api.verifying.comparing import Elements, mismatch
from oarlock.api.verifying.snapshots import is_tensor
from oarlock.capture.interpreter.arguments import bind_arguments, default_of
from oarlock.capture.interpreter.bytecode import UnknownOpcode
from oarlock.capture.interpreter.eager import EagerMachine
from oarlock.capture.interpreter.frames import Frame, Scope, routine_of
from oarlock.capture.polyfills import opcodes
from oarlock.capture.segments import ENTRY
from oarlock.graph import Graph, Location, Node
from oarlock.graph.reachability import reachable
from oarlock.host import eager

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class LoggedValue:
    """The contents that an op gave a tensor. With no op, they came from elsewhere."""

    elements: Elements
    is_taped: bool = False
    op: str = ""
    location: Location | None = None
    operands: tuple["LoggedValue", ...] = ()

    @classmethod
    def of(cls, tensor: Any, *source: Any) -> "LoggedValue":
        return cls(Elements.of(tensor), not getattr(tensor, "stop_gradient", True), *source)

    @property
    def line(self) -> tuple[str, int] | None:
        return self.location and (self.location.file, self.location.line)


class Pool:
    """An index of logged values by their elements."""

    def __init__(self, steps: Iterable[LoggedValue]) -> None:
        self._by_type: dict[str, list[LoggedValue]] = collections.defaultdict(list)
        for step in steps:
            self._by_type[step.elements.type].append(step)

    def like(self, step: LoggedValue) -> Iterable[LoggedValue]:
        return (x for x in self._by_type[step.elements.type] if step.elements.matches(x.elements))

    def lacks(self, step: LoggedValue) -> bool:
        return not any(self.like(step))


class GraphLog(Listener):
    def __init__(self) -> None:
        self.made: list[LoggedValue] = []
        self.read: list[LoggedValue] = []  # By an op or, as a result, by the caller.

    def see_call(self, node: Node, inputs: list[Any], symbols: Any, outputs: list[Any]) -> None:
        self.read += map(LoggedValue.of, inputs)
        self.made += [LoggedValue.of(x, op_name(node), node.location) for x in outputs]

    def see_graph(self, graph: Graph, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        self.read += map(LoggedValue.of, filter(is_tensor, [*inputs, *results]))


class EagerLog(EagerMachine):
    """A log of an eager call, interpreted since CPython shows no tracer an operator's result."""

    def __init__(self, older: Iterable[Any]) -> None:
        super().__init__([])
        self.steps: list[LoggedValue] = []
        self.latest: dict[int, LoggedValue] = {}  # By the `id` of a tensor.
        self._sharers: dict[int, list[Any]] = collections.defaultdict(list)  # By their memory.
        for tensor in older:
            self._step_of(tensor)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.frames = ENTRY.frames((function, args, kwargs, None, None))
        return self.run()

    def invoke(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if function is opcodes.spread_call and type(args[1]) in (tuple, list):
            function, args, kwargs = args[0], tuple(args[1]), args[2] if len(args) > 2 else {}
        if frame := _frame_for(function, args, kwargs):
            self.frames.append(frame)
            return
        caller, depth = self.frames[-1], len(self.frames[-1].stack)
        given = _tensors_in([getattr(function, "__self__", None), *args, *kwargs.values()])
        operands, pc = tuple(map(self._step_of, given)), caller.pc
        super().invoke(function, args, kwargs)
        if not self.frames or self.frames[-1] is not caller or caller.pc != pc:
            return  # It has raised.
        made = [x for x in _tensors_in(caller.stack[depth:]) if id(x) not in self.latest]
        for tensor in given if function is not getattr else ():
            if self._has_changed(tensor):
                made += filter(self._has_changed, self._sharers[eager.memory_of(tensor)])
        name = str(getattr(function, "__name__", type(function).__name__)).strip("_")
        for tensor in made:
            self.steps.append(
                self._keep(tensor, LoggedValue.of(tensor, name, self._line(), operands))
            )

    def makers(self, tensors: Iterable[Any]) -> list[LoggedValue]:
        return [step for x in tensors if (step := self.latest.get(id(x))) and step.op]

    def _has_changed(self, tensor: Any) -> bool:
        before = self.latest[id(tensor)].elements.array
        return Elements.of(tensor).array.tobytes() != before.tobytes()

    def _step_of(self, tensor: Any) -> LoggedValue:
        return self.latest.get(id(tensor)) or self._keep(tensor, LoggedValue.of(tensor))

    def _keep(self, tensor: Any, step: LoggedValue) -> LoggedValue:
        if id(tensor) not in self.latest:
            self._sharers[eager.memory_of(tensor)].append(tensor)
        self.latest[id(tensor)] = step
        return step

    def _line(self) -> Location | None:
        frames = [frame for frame in self.frames if not frame.routine.is_polyfill]
        frames = [frame for frame in frames if not frame.routine.is_library] or frames
        return frames[-1].location if frames else None


def _tensors_in(values: Iterable[Any]) -> list[Any]:
    flat = [x for value in values for x in (value if type(value) in (list, tuple) else [value])]
    return list(filter(is_tensor, flat))


def _frame_for(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
    """An interpreter frame for the call, or None if it is better made for real."""
    if type(function) is types.MethodType:
        return _frame_for(function.__func__, (function.__self__, *args), kwargs)
    if type(function) is not types.FunctionType:
        method = inspect.getattr_static(type(function), "__call__", None)
        is_python = type(method) is types.FunctionType
        return _frame_for(method, (function, *args), kwargs) if is_python else None
    try:
        routine = routine_of(function.__code__)
    except UnknownOpcode:
        return None
    if routine.is_polyfill or routine.needs_real_frame or routine.code.co_flags & _SUSPENDS:
        return None
    default = functools.partial(default_of, function)
    if (slots := bind_arguments(routine, args, kwargs, default)) is None:
        return None
    cells = function.__closure__ or ()
    slots[len(slots) - len(cells) :] = cells
    return Frame(routine, Scope.of(function), slots)


def wrong_value(log: EagerLog, graphs: GraphLog, ends: Iterable[Any]) -> Culprit | None:
    """The first op with a wrong result. `ends` are eager's tensors that came out different."""
    computed, seen = Pool([*graphs.made, *graphs.read]), Pool(log.steps)
    last = log.makers(ends)
    lost = _ancestry(last, computed.lacks)
    for step in filter(lost.__contains__, log.steps):
        if stray := next((x for x in graphs.made if x.line == step.line and seen.lacks(x)), None):
            skipped = [x for x in step.operands if x in lost]
            if skipped and step.op.removeprefix("i") in stray.op:  # Right op, wrong operand.
                return _missing(skipped[0])
            detail = mismatch(step.elements, stray.elements)
            return Culprit(step.op, step.location, f"The graph has `{stray.op}` there: {detail}")
    return _missing(min(last, key=log.steps.index)) if last else None


def _ancestry(
    last: list[LoggedValue], is_followed: Callable[[LoggedValue], bool]
) -> set[LoggedValue]:
    """The values that `last` come from. Only they count, since a graph leaves unused ops out."""
    return reachable(last, lambda value: [x for x in value.operands if x.op and is_followed(x)])


def _missing(step: LoggedValue) -> Culprit:
    return Culprit(step.op, step.location, "The compiled call does not use its result")


def wrong_taping(log: EagerLog, graphs: GraphLog, ends: Iterable[Any]) -> Culprit | None:
    """The first op whose result is on the tape in only one of the runs."""
    used = _ancestry(log.makers(ends), lambda step: True)
    for pool in Pool(graphs.made), Pool(graphs.read):
        for step in filter(used.__contains__, log.steps):
            twins = [x for x in pool.like(step) if x.line in (None, step.line)]
            if twins and all(x.is_taped != step.is_taped for x in twins):
                side = "eagerly" if step.is_taped else "when compiled"
                return Culprit(step.op, step.location, f"Its result passes gradients only {side}")
    return None
