"""The state of a path, and the interface that the parts of a merge share."""

from __future__ import annotations

import abc
import functools
from dataclasses import dataclass, field
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.control.phi import NOTHING, Join
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.state import tensors
from oarlock.capture.state.heap import Changes
from oarlock.capture.state.layout import ObjectSnapshot
from oarlock.capture.state.values import SymbolicTensor
from oarlock.ops.operands import Operand


@dataclass
class State:
    frames: list[Frame]
    changes: Changes = field(default_factory=dict)
    result: Any = None  # Once no frame is left.

    def copy(self) -> State:
        return State([frame.copy() for frame in self.frames], self.changes, self.result)


class Merger(abc.ABC):
    """One attempt at a merge. A side may be missing, and then its values are NOTHING."""

    def __init__(self, join: Join, states: tuple[State | None, State | None]) -> None:
        self.ctx, self.join, self.states = join.ctx, join, states
        self.changes: Changes = {}
        self.variable = "the result"  # What is being merged, in words.
        self.undecided: list[str] = []  # The variables that got a new choice.

    @abc.abstractmethod
    def value(self, a: Any, b: Any) -> Any:
        """The merge of `a` from the first predecessor and `b` from the second."""

    @abc.abstractmethod
    def are_alike(self, a: Any, b: Any) -> bool:
        """Whether `a` and `b` merge into something other than a choice between them."""

    def shared(self, value: Any, a: Any, b: Any) -> Any:
        """Merges a value with itself, on the sides that `a` and `b` are on."""
        return self.value(*(NOTHING if x is NOTHING else value for x in (a, b)))

    def state(self, side: int, value: Any) -> ObjectSnapshot:
        path_state = self.states[side]
        assert path_state is not None
        return self.ctx.heap.state(value, path_state.changes)

    def slot(self, side: int, owner: Any, name: str) -> Any:
        return self.state(side, owner).fields[vars(type(owner))[name]]

    def operand(self, side: int, tensor: SymbolicTensor) -> Operand:
        read = functools.partial(self.slot, side)
        return self.join.sides[side].emit(tensors.operand_of, tensor, read)

    def keep(self, value: Any, state: ObjectSnapshot) -> None:
        """Records an object's state after the merge."""
        self.changes[id(self.ctx.heap.touch(value))] = state

    def disagreement(self, how: str) -> Unsupported:
        return Unsupported("paths-disagree", f"{self.variable} {how}, depending on a tensor")
