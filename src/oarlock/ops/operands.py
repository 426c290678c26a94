"""What capture tells `record` about the arguments of a kernel, and what it learns in return."""

from dataclasses import dataclass, field
from typing import Any

from oarlock.graph import Value
from oarlock.host.kernels import PaddleOp


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor, with the facts about its eager twin that its type leaves out."""

    value: Value
    strides: tuple[int, ...] | None = None  # At the hints of its sizes. None is contiguous.
    stop_gradient: bool = True
    device: str = "cpu"
    taped_if: Value | None = None  # A flag, if it is on the tape on some paths only.


@dataclass(frozen=True, eq=False)
class Scalar:
    """A Python bool, int or float that varies: a 0-d bool, int64 or float64 in the graph."""

    value: Value
    hint: bool | int | float


@dataclass(frozen=True, eq=False)
class Result:
    """A tensor that a kernel returns, and how it is related to the kernel's arguments."""

    operand: Operand
    same_as: Operand | None = None  # Eager returns this argument: the very object.
    view_of: Operand | None = None  # Eager returns a new tensor on this argument's memory.


@dataclass(frozen=True)
class Recording:
    """A recorded call. `result` is a nest of `Result`s and constants, `writes` the new contents."""

    result: Any
    writes: dict[Operand, Operand] = field(default_factory=dict)


@dataclass(frozen=True)
class ViewCall:
    """The recorded call that gave a view of `base`, as its `position`-th tensor."""

    op: PaddleOp
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    base: Operand
    position: int
    is_whole: bool = False  # A slice of everything, which shares the base's state of autograd.

    @property
    def arguments(self) -> dict[str, Any]:
        return self.op.bind(self.args)


class Unrecordable(Exception):
    """The call cannot be a node, and must run for real. The message says why, to the user."""


class KernelRaises(Unrecordable):
    """The call would raise in eager too."""
