"""Functions ready to be interpreted, and their frames."""

from __future__ import annotations

import contextlib
import itertools
import os
import sysconfig
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import CodeType
from typing import Any, ClassVar

import numpy
import paddle

from oarlock.capture.interpreter.bytecode import UnknownOpcode, local_names, translate
from oarlock.capture.interpreter.flow import ControlFlowGraph
from oarlock.capture.interpreter.instructions import Handler
from oarlock.capture.polyfills import iterators
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.graph import Location

_POLYFILLS = os.path.dirname(iterators.__file__) + os.sep
_PACKAGES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (numpy, paddle))
_OARLOCK = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_FRAME_READERS = {"_getframe", "currentframe", "breakpoint", "set_trace"}
_FRAME_READERS |= {"settrace", "setprofile", "setrecursionlimit"}
_ignored: set[str] = set()


def is_library(code: CodeType) -> bool:
    """Whether the code is Python's, NumPy's, Paddle's or ours, and so not the user's."""
    file = code.co_filename
    if file.startswith(_STANDARD):
        return not file[len(_STANDARD) :].startswith(
            ("site-packages", "dist-packages", "test" + os.sep)
        )
    return file.startswith((*_PACKAGES, _OARLOCK, "<frozen "))


class Routine:
    """A code object in our instruction set."""

    def __init__(self, code: CodeType) -> None:
        self.code = code.replace()  # A copy, or the table of routines would keep its own key alive.
        self.names = local_names(code)
        self.is_library = is_library(code)
        self.is_marked = False
        self.is_polyfill = code.co_filename.startswith(_POLYFILLS)
        # An iterator's "next item" and "no more" part ways at once, so merging them is a waste.
        self.instructions = translate(code, code.co_filename != iterators.__file__)
        self.needs_real_frame = not _FRAME_READERS.isdisjoint(code.co_names)

    @property
    def is_ignored(self) -> bool:
        """Whether a break in this code may make a real call of all of it."""
        return (
            self.is_library or self.is_marked or self.code.co_filename.startswith(tuple(_ignored))
        )

    @cached_property
    def flow(self) -> ControlFlowGraph:
        always_live = 0
        if "__class__" in self.code.co_freevars:  # For `super()`.
            always_live = 1 | 1 << self.names.index("__class__")
        names = {arg for op, arg, _, _ in self.instructions if op == "load_global"}
        if names & {"locals", "vars", "dir", "eval", "exec"}:
            always_live = (1 << len(self.names)) - 1
        return ControlFlowGraph(self.instructions, always_live)

    def location(self, index: int) -> Location:
        return Location(self.code.co_filename, self.instructions[index].line, self.code.co_name)


_routines: dict[int, tuple[weakref.ref[CodeType], Routine]] = {}


def routine_of(code: CodeType) -> Routine:
    # By identity: equal code objects may come from different files.
    key = id(code)
    if (known := _routines.get(key)) is None:
        forget = _routines.pop
        known = _routines[key] = weakref.ref(code, lambda _: forget(key, None)), Routine(code)
    return known[1]


def ignore_code(code: CodeType) -> None:
    with contextlib.suppress(UnknownOpcode):
        routine_of(code).is_marked = True


def ignore_path(path: str) -> None:
    _ignored.add(path + os.sep * os.path.isdir(path))


class Scope:
    """The namespaces of a function."""

    __slots__ = ("__weakref__", "builtins", "globals")
    _known: ClassVar[weakref.WeakValueDictionary[Any, Scope]] = weakref.WeakValueDictionary()
    globals: dict[str, Any]
    builtins: dict[str, Any]

    @classmethod
    def of(cls, function: Any) -> Scope:
        key = id(function.__globals__), id(function.__builtins__)
        if (scope := cls._known.get(key)) is None:
            scope = cls._known[key] = cls()
            scope.globals, scope.builtins = function.__globals__, function.__builtins__
        return scope


@dataclass(frozen=True, slots=True)
class Position:
    """All of a paused frame but its values."""

    routine: Routine
    scope: Scope
    pc: int
    depth: int  # Of the stack.
    kept: frozenset[int] = frozenset()  # Slots that are saved even if they are not read again.

    @property
    def live_slots(self) -> list[int]:
        return live_slots(self.routine, self.pc, self.kept)

    def value_names(self) -> list[str]:
        """A name for each of the values of `Frame.save`."""
        stack = [f"<operand {depth}>" for depth in range(self.depth)]
        names = [self.routine.names[slot] for slot in self.live_slots]
        return [*names, *stack, "<exception>", "<generator>"]


def live_slots(routine: Routine, pc: int, kept: frozenset[int]) -> list[int]:
    """The slots that may be read from `pc` on, or by a handler of the instruction before it."""
    live = routine.flow.live
    mask = live[pc]
    if pc and (handler := routine.instructions[pc - 1].handler):
        mask |= live[handler.target]
    return [slot for slot in range(len(routine.names)) if mask >> slot & 1 or slot in kept]


_activations = itertools.count()


@dataclass(slots=True, eq=False)
class Frame:
    routine: Routine
    scope: Scope
    locals: list[Any]
    stack: list[Any] = field(default_factory=list)
    pc: int = 0  # Of the next instruction.
    exception: Any = None  # The one being handled.
    generator: Any = None
    activation: int = field(default_factory=_activations.__next__)  # The same in its copies.
    entry: tuple[int, int] | None = None  # How many calls and tensor ops had been traced before.
    trips: dict[int, tuple[int, int]] = field(default_factory=dict)  # See `control.paths`.
    kept: frozenset[int] = frozenset()  # See `state.lifetimes`.

    def copy(self) -> Frame:
        return replace(
            self, locals=self.locals.copy(), stack=self.stack.copy(), trips=self.trips.copy()
        )

    @property
    def handler(self) -> Handler | None:
        return self.routine.instructions[self.pc - 1].handler

    @property
    def location(self) -> Location:
        return self.routine.location(max(self.pc - 1, 0))

    @property
    def position(self) -> Position:
        return Position(self.routine, self.scope, self.pc, len(self.stack), self.kept)

    def save(self) -> tuple[Any, ...]:
        """The values that are live from here on."""
        live = [self.locals[slot] for slot in live_slots(self.routine, self.pc, self.kept)]
        return (*live, *self.stack, self.exception, self.generator)

    def load(self, values: tuple[Any, ...] | list[Any]) -> None:
        slots = live_slots(self.routine, self.pc, self.kept)
        self.locals = [ABSENT] * len(self.routine.names)
        for slot, value in zip(slots, values, strict=False):
            self.locals[slot] = value
        *self.stack, self.exception, self.generator = values[len(slots) :]

    @classmethod
    def restore(cls, position: Position, values: tuple[Any, ...] | list[Any]) -> Frame:
        frame = cls(position.routine, position.scope, [], pc=position.pc, kept=position.kept)
        frame.load(values)
        return frame

    def variables(self, read_cell: Callable[[Any], Any]) -> dict[str, Any]:
        code = self.routine.code
        cells = code.co_cellvars + code.co_freevars
        pairs = zip(self.routine.names, self.locals, strict=True)
        values = {
            name: read_cell(value) if name in cells and value is not ABSENT else value
            for name, value in pairs
        }
        return {name: value for name, value in values.items() if value is not ABSENT}

    def super_arguments(self, read_cell: Callable[[Any], Any]) -> tuple[Any, Any] | None:
        """The class and the instance that `super()` uses in this frame."""
        code, names = self.routine.code, self.routine.names
        if not code.co_argcount or "__class__" not in code.co_freevars:
            return None
        first = read_cell(self.locals[0]) if names[0] in code.co_cellvars else self.locals[0]
        cls = read_cell(self.locals[names.index("__class__")])
        return None if first is ABSENT or cls is ABSENT else (cls, first)
