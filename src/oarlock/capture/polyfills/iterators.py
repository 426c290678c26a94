"""Iterators whose state is in plain attributes, where it can be forked, merged and rebuilt."""

import collections
import operator
from typing import Any, Self

from oarlock.capture.polyfills.markers import ABSENT, DONE


def prefer_branch(flag: bool) -> bool:
    """Asks that a test on a symbolic size be made in the graph, rather than by a guard."""
    return flag


def is_unchanged(container: Any, members: tuple[Any, ...]) -> bool:
    """Whether a dict, a set or a deque still has just these keys or items."""
    if isinstance(container, set):
        return set.__eq__(container, set(members))
    if isinstance(container, collections.deque):
        return [*map(id, collections.deque.__iter__(container))] == [*map(id, members)]
    base: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
    return tuple(base.__iter__(container)) == members


def leave_to_cpython() -> None:
    """Asks that the function with this loop run eagerly, if it has not yet passed a break."""


class Iterator:
    __slots__ = ()

    def advance(self, default: Any) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = self.advance(DONE)
        if item is DONE:
            raise StopIteration
        return item


def next_or_default(iterator: Any, method: Any, default: Any) -> Any:
    try:
        return method(iterator)
    except StopIteration:
        return default


class SequenceIterator(Iterator):
    """Iterates over a list, a tuple or a tensor's rows. It sees items that are added meanwhile."""

    __slots__ = ("index", "item_at", "length", "sequence")

    def __init__(self, items: Any, length: Any, item_at: Any) -> None:
        self.sequence, self.length, self.item_at, self.index = items, length, item_at, 0

    def advance(self, default: Any) -> Any:
        index = self.index
        if index is not None and prefer_branch(index < self.length(self.sequence)):
            self.index = index + 1
            return self.item_at(self.sequence, index)
        self.index = None  # type: ignore[assignment]
        return default

    def __length_hint__(self) -> int:
        return 0 if self.index is None else max(self.length(self.sequence) - self.index, 0)


class SubscriptIterator(Iterator):
    """Iterates over an object that only has `__getitem__`."""

    __slots__ = ("index", "sequence")

    def __init__(self, items: Any) -> None:
        self.sequence, self.index = items, 0

    def advance(self, default: Any) -> Any:
        if self.sequence is None:
            return default
        try:
            item = self.sequence[self.index]
        except (IndexError, StopIteration):
            self.sequence = None
            return default
        self.index += 1
        return item


class RangeIterator(Iterator):
    __slots__ = ("left", "step", "value")

    def __init__(self, start: int, step: int, count: int) -> None:
        self.value, self.step, self.left = start, step, count

    def advance(self, default: Any) -> Any:
        if prefer_branch(self.left > 0):
            value = self.value
            self.value = value + self.step
            self.left -= 1
            return value
        return default

    def __length_hint__(self) -> int:
        return self.left


class TableIterator(Iterator):
    """Iterates over the keys, values or items of a dict, or over a set."""

    __slots__ = ("index", "kind", "members", "order", "step", "table")

    def __init__(self, table: Any, keys: tuple[Any, ...], kind: str, step: int = 1) -> None:
        self.table, self.members, self.kind, self.index = table, keys, kind, 0
        self.order, self.step = keys if step > 0 else keys[::-1], step

    def advance(self, default: Any) -> Any:
        table, index = self.table, self.index
        if table is None:
            return default
        if not is_unchanged(table, self.members):
            self._refuse_change()
        if index == len(self.order):
            self.table = None
            return default
        self.index = index + 1
        key = self.order[index]
        if self.kind == "set" or self.kind == "keys":
            return key
        value = dict.__getitem__(table, key)
        return value if self.kind == "values" else (key, value)

    def _refuse_change(self) -> None:
        table, is_set = self.table, self.kind == "set"
        if isinstance(table, collections.OrderedDict):
            if self.index < len(self.order):
                raise RuntimeError("OrderedDict mutated during iteration")
        elif (set.__len__(table) if is_set else dict.__len__(table)) != len(self.order):
            raise RuntimeError(f"{'Set' if is_set else 'dictionary'} changed size during iteration")
        else:
            leave_to_cpython()  # What comes next depends on the layout of the hash table.
            raise RuntimeError("dictionary keys changed during iteration")

    def __length_hint__(self) -> int:
        return len(self.order) - self.index


class DequeIterator(Iterator):
    __slots__ = ("index", "members", "sequence", "step")

    def __init__(self, items: Any, members: tuple[Any, ...], step: int) -> None:
        self.sequence, self.members, self.step, self.index = items, members, step, 0

    def advance(self, default: Any) -> Any:
        items, index, count = self.sequence, self.index, len(self.members)
        if index == count and self.step < 0:
            return default
        if not is_unchanged(items, self.members):
            if collections.deque.__len__(items) != count:
                raise RuntimeError("deque mutated during iteration")
            leave_to_cpython()  # It lets an item be set, but not the deque be rotated.
        if index == count:
            return default
        self.index = index + 1
        return collections.deque.__getitem__(items, index if self.step > 0 else -1 - index)

    def __length_hint__(self) -> int:
        return len(self.members) - self.index


class Reversed(Iterator):
    __slots__ = ("item_at", "left", "sequence")

    def __init__(self, length: Any, item_at: Any, items: Any) -> None:
        self.sequence, self.item_at, self.left = items, item_at, length(items)

    def advance(self, default: Any) -> Any:
        if prefer_branch(self.left > 0):
            self.left -= 1
            if type(self.sequence) is not list or self.left < len(self.sequence):
                return self.item_at(self.sequence, self.left)
            self.left = 0
        return default

    def __length_hint__(self) -> int:
        return self.left


class Enumerate(Iterator):
    __slots__ = ("count", "source")

    def __init__(self, iterable: Any, start: int = 0) -> None:
        self.source, self.count = iter(iterable), operator.index(start)

    def advance(self, default: Any) -> Any:
        item = next(self.source, DONE)
        if item is DONE:
            return default
        self.count += 1
        return self.count - 1, item


class Zip(Iterator):
    __slots__ = ("sources", "strict")

    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        self.sources, self.strict = tuple([iter(each) for each in iterables]), strict

    def advance(self, default: Any) -> Any:
        return self._from(0, (), default) if self.sources else default

    def _from(self, position: int, items: tuple[Any, ...], default: Any) -> Any:
        # Recursion, since a loop that ends on a tensor would be traced as a loop of the graph.
        if position == len(self.sources):
            return items
        item = next(self.sources[position], DONE)
        if item is not DONE:
            return self._from(position + 1, (*items, item), default)
        if self.strict:
            self._check_ended(position, position or 1)
        return default

    def _check_ended(self, ended: int, position: int) -> None:
        if position == len(self.sources):
            return
        if ended or next(self.sources[position], DONE) is not DONE:
            others = "argument 1" if position == 1 else f"arguments 1-{position}"
            length = "shorter" if ended else "longer"
            raise ValueError(f"zip() argument {position + 1} is {length} than {others}")
        self._check_ended(ended, position + 1)


class Map(Iterator):
    __slots__ = ("function", "source")

    def __init__(self, function: Any, first: Any, /, *others: Any) -> None:
        self.function, self.source = function, Zip(first, *others)

    def advance(self, default: Any) -> Any:
        items = self.source.advance(DONE)
        if items is DONE:
            return default
        try:
            return self.function(*items)
        except StopIteration:
            return default


class Filter(Iterator):
    __slots__ = ("source", "test")

    def __init__(self, test: Any, iterable: Any, /) -> None:
        self.test, self.source = bool if test is None else test, iter(iterable)

    def advance(self, default: Any) -> Any:
        for item in self.source:
            if self.test(item):
                return item
        return default


class CallIterator(Iterator):
    """`iter(function, sentinel)`."""

    __slots__ = ("function", "sentinel")

    def __init__(self, function: Any, sentinel: Any) -> None:
        self.function, self.sentinel = function, sentinel

    def advance(self, default: Any) -> Any:
        if self.function is not ABSENT:
            item = next_or_default(self.function, _call, self.sentinel)
            if item is not self.sentinel and item != self.sentinel:
                return item
            self.function = ABSENT
        return default


def _call(function: Any) -> Any:
    return function()
