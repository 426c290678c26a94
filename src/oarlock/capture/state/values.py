"""The symbolic values, which stand for what is not known while tracing. All others are real."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

from oarlock.capture.guards.guard_set import Origin
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.graph import Condition, Polynomial, Value
from oarlock.ops.operands import Operand, ViewCall

GLOBALS = "<globals>"
"""The path of a module's namespace, whose names need no prefix."""

Provenance: TypeAlias = tuple[int | Polynomial | Value, ...]
"""See `state.provenance`. A value stands for its elements."""

storage_serials = itertools.count()


class Symbolic:
    __slots__ = ()


class Storage:
    """The memory that a tensor shares with its views. A write gives it new `contents`."""

    __slots__ = ("contents", "links", "may_be_strided", "origin", "provenance", "serial")

    def __init__(
        self,
        contents: Operand,
        origin: Origin | None = None,
        links: frozenset[Storage] = frozenset(),
        provenance: Provenance = (),
        may_be_strided: bool = False,
    ) -> None:
        self.contents = contents
        self.origin = origin  # Of the input that it belongs to.
        self.links = links  # The storages that it may be, depending on the path taken.
        self.provenance = provenance  # Empty while it is simply this allocation.
        self.may_be_strided = may_be_strided  # In eager, it may be a view that is not contiguous.
        self.serial = next(storage_serials)

    @property
    def aliases(self) -> frozenset[Storage]:
        return self.links | {self}


class SymbolicTensor(Symbolic):
    """A storage, seen through a chain of views."""

    __slots__ = ("cls", "first_value", "is_cut", "operand", "seen", "storage", "views")

    def __init__(
        self,
        cls: type,
        storage: Storage,
        views: tuple[ViewCall, ...] = (),
        operand: Operand | None = None,
    ) -> None:
        self.cls = cls
        self.storage = storage
        self.views = views
        self.seen: Operand | None = storage.contents
        self.operand = operand or storage.contents  # Valid while the storage holds `seen`.
        self.first_value = self.operand.value
        self.is_cut = False  # `stop_gradient` was set on it.

    @property
    def origin(self) -> Origin | None:
        return None if self.views else self.storage.origin

    def become(self, other: SymbolicTensor) -> None:
        for field in self.__slots__:
            setattr(self, field, getattr(other, field))


@dataclass(frozen=True, eq=False)
class TensorName(Symbolic):
    """The name that Paddle will give a tensor. All that is known of it is that it is not empty."""

    tensor: SymbolicTensor


@dataclass(frozen=True, eq=False)
class SymbolicScalar(Symbolic):
    """A number, a flag or another immutable value of type `kind` that differs between calls.

    An int is a `size`, and a comparison of ints a `condition`. Anything else is computed before
    the graph runs, at an `origin`, or by the graph, as a `value`. Text that shows such a value is
    made after the graph has run, by its `recipe`: a function and its arguments.
    """

    kind: type
    hint: Any
    size: Polynomial | None = None
    condition: Condition | None = None
    origin: Origin | None = None
    value: Value | None = None
    recipe: tuple[Any, ...] | None = None
    prefers_branch: bool = False
    shape: Any = None  # If this is a tensor's `size`, which can also be called.


@dataclass(frozen=True, eq=False)
class Choice(Symbolic):
    """One of several values that have no common form. Using it forks the path on `index`."""

    index: Value
    options: tuple[Any, ...]


def may_be_absent(value: Any) -> bool:
    """Whether a variable or an entry is unset on some of the paths that were merged."""
    return type(value) is Choice and any(option is ABSENT for option in value.options)


@dataclass(frozen=True, eq=False)
class DynamicList(Symbolic):
    """A list's dynamic part: any number of tensors, of numbers, or of tuples of them."""

    items: Value
    kind: type  # Of each item.
    stop_gradient: bool = True
    device: str = "cpu"
    links: frozenset[Storage] = frozenset()  # The storages of the tensors that went into it.
    columns: tuple[
        DynamicList, ...
    ] = ()  # Of tuples. Then `items` is the first one's, for its length.
    provenances: Value | None = None  # A list with a vector for each item, if the trace keeps them.
    may_be_strided: bool = False  # An item may be a view that is not contiguous.
    taped_if: Value | None = None  # For tensors, a list of flags: whether each is on the tape.
    may_stop_gradient: bool = False  # An item may be off the tape.
    may_repeat: bool = False  # Two items may share memory.


@dataclass(frozen=True, eq=False)
class Unread(Symbolic):
    """A value from outside that nothing has looked at yet, so that nothing guards it."""

    origin: Origin
    value: Any
