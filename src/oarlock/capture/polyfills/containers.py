"""The methods of builtin containers that compare items or are made of simpler steps.

As in C, they use the storage of a container and not the methods that a subclass overrides.
"""

import collections
import operator
import sys
from typing import Any

from oarlock.capture.polyfills import iterators
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.polyfills.opcodes import class_attribute


def items_of(sequence: Any) -> tuple[Any, ...]:
    """The items in a list, a tuple or a deque."""
    if isinstance(sequence, list | tuple):
        return tuple((list if isinstance(sequence, list) else tuple).__iter__(sequence))  # type: ignore[arg-type]
    return tuple(collections.deque.__iter__(sequence))


def stored_keys(table: Any) -> tuple[Any, ...]:
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    return tuple(base.__iter__(table))


def store(table: Any, key: Any, value: Any) -> None:
    if isinstance(table, collections.OrderedDict):
        table[key] = value  # Its C methods do defer to a subclass.
    else:
        dict.__setitem__(table, key, value)


def discard(table: Any, key: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    base.__delitem__(table, key)


def compare_sequences(test: Any, a: tuple[Any, ...], b: tuple[Any, ...]) -> Any:
    is_equality = test is operator.eq or test is operator.ne
    if is_equality and len(a) != len(b):
        return test is operator.ne
    return _compare_from(0, test, is_equality, a, b)


def _compare_from(position: int, test: Any, is_equality: bool, a: Any, b: Any) -> Any:
    if position == len(a) or position == len(b):
        return test(len(a), len(b))
    left, right = a[position], b[position]
    if (type(left) is not int and left is right) or left == right:
        return _compare_from(position + 1, test, is_equality, a, b)
    return test is operator.ne if is_equality else test(left, right)


def _is_match(item: Any, wanted: Any) -> Any:
    return (type(item) is not int and item is wanted) or item == wanted


def sequence_contains(sequence: Any, wanted: Any, /) -> bool:
    return _find(items_of(sequence), wanted, 0) is not None


def _find(items: tuple[Any, ...], wanted: Any, position: int) -> int | None:
    if len(items) > 64:  # Too deep to recurse; a loop that ends on a tensor is retraced instead.
        for later in range(position, len(items)):
            if _is_match(items[later], wanted):
                return later
        return None
    if position >= len(items):
        return None
    return position if _is_match(items[position], wanted) else _find(items, wanted, position + 1)


def index(sequence: Any, wanted: Any, start: int = 0, stop: int = sys.maxsize, /) -> int:
    items = items_of(sequence)
    start, stop, _ = slice(start, stop).indices(len(items))
    position = _find(items[:stop], wanted, start)
    if position is None:
        raise ValueError(f"{type(sequence).__name__}.index(x): x not in {type(sequence).__name__}")
    return position


def count(sequence: Any, wanted: Any, /) -> int:
    return sum([bool(_is_match(item, wanted)) for item in items_of(sequence)])


def remove(sequence: Any, wanted: Any, /) -> None:
    base: Any = list if isinstance(sequence, list) else collections.deque
    position = _find(items_of(sequence), wanted, 0)
    if position is None:
        raise ValueError(f"{base.__name__}.remove(x): x not in {base.__name__}")
    base.__delitem__(sequence, position)


def one_by_one(extend: Any, container: Any, /, *sources: Any) -> Any:
    """`extend` and its kin take each item as it comes, and what makes the next one may look."""
    for source in sources:
        for item in source:
            extend(container, (item,))
    return extend(container, ())


def set_at(items: list[Any], index: int, value: Any) -> None:
    """`items[index] = value`, where only the graph knows the index or the length."""
    if not -len(items) <= index < len(items):
        raise IndexError("list assignment index out of range")
    index %= len(items)
    changed = [value if position == index else old for position, old in enumerate(items)]
    refill(items, changed)


def part_of(items: list[Any], window: slice) -> list[Any]:
    """`items[window]`, where only the graph knows the length."""
    step, count = 1 if window.step is None else window.step, len(items)
    low, high = (0, count) if step > 0 else (-1, count - 1)

    def clamped(bound: int | None, default: int) -> int:
        return (
            default if bound is None else max(bound + count, low) if bound < 0 else min(bound, high)
        )

    start = clamped(window.start, low if step > 0 else high)
    stop = clamped(window.stop, high if step > 0 else low)
    return [items[position] for position in range(start, stop, step)]


def pop_at(items: list[Any], index: int = -1) -> Any:
    item, index = items[index], index % len(items)
    refill(items, [other for position, other in enumerate(items) if position != index])
    return item


def refill(items: list[Any], source: list[Any]) -> None:
    list.__setitem__(items, slice(None), source)


def sort(items: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    list.__setitem__(items, slice(None), sorted(items_of(items), key=key, reverse=reverse))


def update(table: Any, source: Any = (), /, **named: Any) -> None:
    if isinstance(source, dict) and class_attribute(type(source), "__iter__") is dict.__iter__:
        for key in stored_keys(source):
            store(table, key, dict.__getitem__(source, key))
    elif hasattr(source, "keys"):
        for key in list(source.keys()):
            store(table, key, source[key])
    else:
        for key, value in source:
            store(table, key, value)
    for key in named:
        store(table, key, named[key])


def update_in_place(table: Any, source: Any, /) -> Any:
    update(table, source)
    return table


def union(table: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    return update_in_place(copy(table), other)


def reflected_union(table: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    return update_in_place(update_in_place(_empty_like(table), other), table)


def _empty_like(table: Any) -> Any:
    if isinstance(table, collections.defaultdict):
        return type(table)(table.default_factory)
    return type(table)() if isinstance(table, collections.OrderedDict) else {}


def copy(table: Any, /) -> Any:
    return update_in_place(_empty_like(table), table)


def from_keys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    table = cls()
    for key in keys:
        table[key] = value
    return table


def set_default(table: Any, key: Any, default: Any = None) -> Any:
    if not dict.__contains__(table, key):
        store(table, key, default)
        return default
    return dict.__getitem__(table, key)


def pop(table: Any, key: Any, default: Any = ABSENT) -> Any:
    value = dict.get(table, key, ABSENT)
    if value is not ABSENT:
        discard(table, key)
        return value
    if default is ABSENT:
        raise KeyError(key)
    return default


def pop_item(table: Any, last: bool = True) -> tuple[Any, Any]:
    keys = stored_keys(table)
    if not keys:
        raise KeyError("popitem(): dictionary is empty")
    key = keys[-1 if last else 0]
    return key, pop(table, key)


def clear(table: Any, /) -> None:
    for key in stored_keys(table):
        discard(table, key)


def move_to_end(table: Any, key: Any, last: bool = True) -> None:
    if not dict.__contains__(table, key):
        raise KeyError(key)
    for moved in (key,) if last else [other for other in stored_keys(table) if other != key]:
        collections.OrderedDict.__setitem__(table, moved, pop(table, moved))


def tables_equal(a: Any, b: Any, /) -> Any:
    if not isinstance(b, dict):
        return NotImplemented
    if dict.__len__(a) != dict.__len__(b):
        return False
    for key in stored_keys(a):
        other = dict.get(b, key, ABSENT)
        if other is ABSENT or not _is_match(dict.__getitem__(a, key), other):
            return False
    are_ordered = isinstance(a, collections.OrderedDict) and isinstance(b, collections.OrderedDict)
    return not are_ordered or stored_keys(a) == stored_keys(b)


def tables_differ(a: Any, b: Any, /) -> Any:
    equal = tables_equal(a, b)
    return equal if equal is NotImplemented else not equal


def start_default_dict(table: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    table.default_factory = factory
    update(table, *args, **named)


def make_default(table: Any, key: Any, /) -> Any:
    if table.default_factory is None:
        raise KeyError(key)
    value = table[key] = table.default_factory()
    return value


class TableView:
    """`keys()`, `values()` or `items()` of a dict."""

    __slots__ = ("kind", "table")

    def __init__(self, kind: str, table: Any, /) -> None:
        self.table, self.kind = table, kind

    def __iter__(self) -> Any:
        return iterators.TableIterator(self.table, stored_keys(self.table), self.kind)

    def __reversed__(self) -> Any:
        return iterators.TableIterator(self.table, stored_keys(self.table)[::-1], self.kind)

    def __len__(self) -> int:
        return dict.__len__(self.table)

    def __contains__(self, wanted: Any) -> bool:
        if self.kind == "keys":
            return dict.__contains__(self.table, wanted)
        return wanted in list(self)

    def __repr__(self) -> str:
        return repr(self.rebuild())

    def __eq__(self, other: Any) -> Any:
        return self._as_sets(operator.eq, other)

    def __le__(self, other: Any) -> Any:
        return self._as_sets(operator.le, other)

    def __ge__(self, other: Any) -> Any:
        return self._as_sets(operator.ge, other)

    def __lt__(self, other: Any) -> Any:
        return self._as_sets(operator.lt, other)

    def __gt__(self, other: Any) -> Any:
        return self._as_sets(operator.gt, other)

    def _as_sets(self, test: Any, other: Any) -> Any:
        if self.kind == "values" or not isinstance(
            other, (set, frozenset, type({}.keys()), type({}.items()))
        ):
            return NotImplemented
        return test(set(self), set(other))

    def __and__(self, other: Any) -> set[Any]:
        return set(self) & set(other)

    def __or__(self, other: Any) -> set[Any]:
        return set(self) | set(other)

    def __xor__(self, other: Any) -> set[Any]:
        return set(self) ^ set(other)

    def __sub__(self, other: Any) -> set[Any]:
        return set(self) - set(other)

    def __rsub__(self, other: Any) -> set[Any]:
        return set(other) - set(self)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def isdisjoint(self, other: Any) -> bool:
        return not self & other

    def rebuild(self) -> Any:
        return real_view(self.table, self.kind)


def real_view(table: Any, kind: str) -> Any:
    is_ordered = isinstance(table, collections.OrderedDict)
    return getattr(collections.OrderedDict if is_ordered else dict, kind)(table)


class TableProxy:
    """A `mappingproxy` that is made in the call."""

    __slots__ = ("table",)

    def __init__(self, table: Any) -> None:
        self.table = table

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self.table.get(key, default)

    def keys(self) -> Any:
        return self.table.keys()

    def values(self) -> Any:
        return self.table.values()

    def items(self) -> Any:
        return self.table.items()

    def copy(self) -> Any:
        return self.table.copy()

    def __getitem__(self, key: Any) -> Any:
        return self.table[key]

    def __contains__(self, key: Any) -> bool:
        return key in self.table

    def __iter__(self) -> Any:
        return iter(self.table)

    def __reversed__(self) -> Any:
        return reversed(self.table)

    def __len__(self) -> int:
        return len(self.table)

    def __eq__(self, other: Any) -> Any:
        return self.table == other

    def __or__(self, other: Any) -> Any:
        return self.table | other

    def __ror__(self, other: Any) -> Any:
        return other | self.table

    def __str__(self) -> str:
        return str(self.table)

    def __repr__(self) -> str:
        return f"mappingproxy({self.table!r})"
