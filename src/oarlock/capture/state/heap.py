"""The objects of a trace.

Objects that the trace made are changed in place. Objects from outside never are: reading one adds
guards, and writing to one goes to a journal that is itself made of the trace's own dicts and
lists. So one undo log covers all state, and that is what lets paths fork.
"""

import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from oarlock.capture.guards.guard_set import Guards, Origin, brief
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, layout
from oarlock.capture.state.layout import ObjectSnapshot
from oarlock.capture.state.values import (
    Choice,
    Storage,
    Symbolic,
    SymbolicScalar,
    SymbolicTensor,
    TensorName,
)

Changes = dict[int, ObjectSnapshot]


@dataclass(eq=False, slots=True)
class OutsideObject:
    """An object from outside, and the journal of what the trace has done to it."""

    value: Any
    origin: Origin
    fields: dict[Any, Any] | None = None  # By descriptor; for a class, by name.
    written: dict[Any, Any] | None = None  # Of a dict.
    removed: dict[Any, Any] | None = None  # Of a dict, before `written` applies.
    mirror: Any = None  # The present items of a list, a set or a deque.
    original: Any = None  # Its items before the trace, once they have all been read.

    @property
    def is_constant(self) -> bool:
        return self.origin.code.startswith("c")

    def journal(self) -> list[Any]:
        parts = self.fields, self.written, self.removed, self.mirror
        return [part for part in parts if part is not None]


class Heap:
    """The trace's own objects and those from outside, with the undo log for forks."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.outside: dict[int, OutsideObject] = {}
        self.made: dict[int, Any] = {}  # Functions, cells and instances that the trace made.
        self.journalled: dict[int, OutsideObject] = {}
        self.anchors: list[Any] = []  # What outlives the frames, the journal aside.
        self.identified: set[int] = set()  # Objects whose identity has mattered.
        self.namespaces: dict[int, Any] = {}  # Dicts of attributes, whose order is not kept.
        self.traced_ids: set[int] = set()  # What `id` gave for the trace's own objects.
        self.set_histories: dict[int, tuple[Any, Any]] = {}  # See `state.set_order`.
        self.has_dynamic_lists = False
        self.is_forked = False
        self._kept: list[Any] = []
        self._paths: dict[str, int] = {}
        self._before: dict[int, tuple[Any, ObjectSnapshot]] = {}
        # Of those, the ones that the present path has changed. A merge leaves out the dead, so a
        # switch costs no more at the end of a long arm than at its start.
        self._changed: set[int] = set()

    def adopt(self, value: Any, origin: Origin | None = None, path: str = "") -> OutsideObject:
        """Registers an object as being from outside; without an origin, as a constant."""
        entry = self.outside.get(id(value))
        if entry and not origin and entry.is_constant:
            return entry
        origin = origin or Origin(self.guards.constant(value), self._unique(path or brief(value)))
        if entry is None:
            entry = self.outside[id(value)] = OutsideObject(value, origin)
        elif origin.code != entry.origin.code:
            self.guards.require_same(origin, entry.origin)
        return entry

    def _unique(self, path: str) -> str:
        """Makes a path unique, since the history of values is keyed by it."""
        self._paths[path] = count = self._paths.get(path, 0) + 1
        return path if count == 1 else f"{path}#{count}"

    def entry(self, value: Any) -> OutsideObject | None:
        entry = self.outside.get(id(value))
        return self.adopt(value) if entry is None and kinds.is_pinned(value) else entry

    def track(self, value: Any) -> Any:
        self.made[id(value)] = value
        return value

    def keep(self, value: Any) -> Any:
        """Keeps the `id` of a value from being used again."""
        self._kept.append(value)
        return value

    def origin_of(self, value: Any) -> Origin | None:
        if type(value) is SymbolicTensor:
            return value.origin
        return entry.origin if (entry := self.outside.get(id(value))) else None

    def identify(self, value: Any) -> None:
        """Notes that the trace relies on which of the outside objects this one is."""
        if self.origin_of(value) and not kinds.is_constant(value):
            self.identified.add(id(value))

    def journal(self, entry: OutsideObject, part: str, empty: Callable[[], Any] = dict) -> Any:
        """A part of an object's journal, ready to be changed."""
        if getattr(entry, part) is None:
            setattr(entry, part, empty())
            self.journalled[id(entry.value)] = entry
        return self.touch(getattr(entry, part))

    def roots(self) -> list[Any]:
        journals = (part for entry in self.journalled.values() for part in entry.journal())
        return [*self.anchors, *journals]

    def touch(self, value: Any) -> Any:
        """Logs an object of the trace for undo. It must come before every change to one."""
        if self.is_forked:
            self._changed.add(id(value))
            if id(value) not in self._before:
                self._before[id(value)] = value, layout.snapshot(value)
        return value

    def changes(self) -> Changes:
        """The state of every object that this path has changed since the first fork."""
        return {key: layout.snapshot(self._before[key][0]) for key in self._changed}

    def switch(self, changes: Changes) -> None:
        changed = {key for key in changes if key in self._before}
        for key in self._changed | changed:
            value, before = self._before[key]
            layout.restore(value, changes.get(key, before))
        self._changed = changed

    def state(self, value: Any, changes: Changes | None = None) -> ObjectSnapshot:
        """The state of an object on the path with these changes, or else on the present one."""
        if changes is None or id(value) not in self._before:
            return layout.snapshot(value)
        return changes.get(id(value)) or self._before[id(value)][1]

    def end_forks(self) -> None:
        self.is_forked = False
        self._before.clear()
        self._changed.clear()

    def is_mutable(self, value: Any) -> bool:
        """Whether this is one of the trace's own objects, with state that may change."""
        if id(value) in self.outside:
            return False
        mutable_kinds = (*kinds.CONTAINERS, BaseException, Storage, SymbolicTensor)
        return id(value) in self.made or issubclass(type(value), mutable_kinds)

    def fixed_parts(self, value: Any) -> list[Any]:
        """What a mutable object holds that is not in its snapshot, and never changes."""
        closure = (value.__closure__ or ()) if type(value) is types.FunctionType else ()
        attributes = layout.attribute_dict(value)
        return [*closure] if attributes is None else [*closure, attributes]

    def children(self, value: Any, changes: Changes | None = None) -> Iterable[Any]:
        if issubclass(type(value), Symbolic):
            return _symbolic_children(value)
        if type(value) is Storage or id(value) in self.outside:
            return ()
        if (parts := kinds.parts_of(value)) is not None:
            return parts
        if not self.is_mutable(value):
            return ()
        items, fields = self.state(value, changes)
        contents = [*items, *items.values()] if type(items) is dict else items or ()
        return [*contents, *fields.values(), *self.fixed_parts(value)]

    def reachable(self, roots: Iterable[Any], changes: Changes | None = None) -> Iterator[Any]:
        seen: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            value = pending.pop()
            if id(value) not in seen and value is not None and value is not ABSENT:
                seen[id(value)] = value
                if type(value) not in kinds.SCALARS:
                    yield value
                    pending += self.children(value, changes)

    def release(self) -> None:
        """Breaks the trace's reference cycles, so that the user's objects are freed at once."""
        for value in self.made.values():
            if type(value) is types.CellType:
                value.cell_contents = None
            elif attributes := layout.attribute_dict(value):
                attributes.clear()
        self._kept.clear()
        self.namespaces.clear()
        for table in (self.outside, self.made, self.journalled, self.anchors, self.set_histories):
            table.clear()
        self.end_forks()


def _symbolic_children(value: Any) -> Iterable[Any]:
    match value:
        case SymbolicTensor():
            return (value.storage,)
        case Choice():
            return value.options
        case TensorName():
            return (value.tensor,)
        case SymbolicScalar():
            return value.shape, value.recipe
    return ()
