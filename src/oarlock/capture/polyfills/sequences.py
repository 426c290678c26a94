"""The methods of lists, tuples and deques that compare items or are made of simpler steps.

As in C, they use the storage of a container and not the methods that a subclass overrides.
"""

import collections
import operator
import sys
from typing import Any


def items_of(sequence: Any) -> tuple[Any, ...]:
    """The items in a list, a tuple or a deque."""
    if isinstance(sequence, list | tuple):
        return tuple((list if isinstance(sequence, list) else tuple).__iter__(sequence))  # type: ignore[arg-type]
    return tuple(collections.deque.__iter__(sequence))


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


def is_match(item: Any, wanted: Any) -> Any:
    return (type(item) is not int and item is wanted) or item == wanted


def sequence_contains(sequence: Any, wanted: Any, /) -> bool:
    return _find(items_of(sequence), wanted, 0) is not None


def _find(items: tuple[Any, ...], wanted: Any, position: int) -> int | None:
    if len(items) > 64:  # Too deep to recurse; a loop that ends on a tensor is retraced instead.
        for later in range(position, len(items)):
            if is_match(items[later], wanted):
                return later
        return None
    if position >= len(items):
        return None
    return position if is_match(items[position], wanted) else _find(items, wanted, position + 1)


def index(sequence: Any, wanted: Any, start: int = 0, stop: int = sys.maxsize, /) -> int:
    items = items_of(sequence)
    start, stop, _ = slice(start, stop).indices(len(items))
    position = _find(items[:stop], wanted, start)
    if position is None:
        raise ValueError(f"{type(sequence).__name__}.index(x): x not in {type(sequence).__name__}")
    return position


def count(sequence: Any, wanted: Any, /) -> int:
    return sum([bool(is_match(item, wanted)) for item in items_of(sequence)])


def remove(sequence: Any, wanted: Any, /) -> None:
    base: Any = list if isinstance(sequence, list) else collections.deque
    position = _find(items_of(sequence), wanted, 0)
    if position is None:
        raise ValueError(f"{base.__name__}.remove(x): x not in {base.__name__}")
    base.__delitem__(sequence, position)


def one_by_one(extend: Any, container: Any, /, *sources: Any) -> Any:
    """`extend` and the like, an item at a time: what makes the next item may read the container."""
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
        if bound is None:
            return default
        return max(bound + count, low) if bound < 0 else min(bound, high)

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
