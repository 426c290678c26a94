"""Builtin functions that call back into Python."""

import operator
from types import MethodDescriptorType
from typing import Any

from oarlock.capture.polyfills import iterators
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.polyfills.opcodes import bind, class_attribute


def sum_(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes, bytearray)):
        raise TypeError(f"sum() can't sum {type(start).__name__} [use join instead]")
    for item in iterable:
        start = start + item
    return start


def prod(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def any_(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


def all_(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def extreme(pick: Any, /, *args: Any, key: Any = None, default: Any = ABSENT) -> Any:
    """`min` or `max`, whichever `pick` is."""
    if not args or (len(args) > 1 and default is not ABSENT):
        raise TypeError(f"{pick.__name__}() takes an iterable, or several values and no default")
    best: Any = ABSENT
    best_key: Any = ABSENT
    for item in args[0] if len(args) == 1 else args:
        item_key = item if key is None else key(item)
        if best is ABSENT:
            best, best_key = item, item_key
        elif key is None and type(item) is int and type(best) is int:
            best = best_key = pick(best, item)
        elif item_key < best_key if pick is min else item_key > best_key:
            best, best_key = item, item_key
    if best is ABSENT:
        return pick(()) if default is ABSENT else default
    return best


def sorted_(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(iterable)
    keys = items if key is None else [key(item) for item in items]
    return [items[position] for position in sorting_order(keys, bool(reverse))]


def sorting_order(keys: list[Any], reverse: bool) -> list[int]:
    """The positions of the keys, stably sorted."""
    order: list[int] = []
    for position, key in enumerate(keys):
        low, high = 0, position
        while low < high:
            middle = (low + high) // 2
            other = keys[order[middle]]
            if other < key if reverse else key < other:
                high = middle
            else:
                low = middle + 1
        order.insert(low, position)
    return order


def with_items(function: Any, position: int, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the call again, with one iterable argument drained into a list."""
    source = args[position]
    hint = class_attribute(type(source), "__length_hint__")
    has_python_hint = hint is not ABSENT and type(hint) is not MethodDescriptorType
    if (
        has_python_hint
        and not isinstance(source, iterators.Iterator)
        and not hasattr(type(source), "__len__")
    ):
        bind(hint, source, type(source))()
    items = [item for item in source]  # noqa: C416 - This is how `list` is traced.
    return function(*args[:position], items, *args[position + 1 :], **kwargs)


def with_index(function: Any, position: int, /, *args: Any) -> Any:
    return function(*args[:position], operator.index(args[position]), *args[position + 1 :])


def divide_with_remainder(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def make_range(first: Any, stop: Any = ABSENT, step: Any = 1, /) -> Any:
    start = 0 if stop is ABSENT else operator.index(first)
    stop, step = operator.index(first if stop is ABSENT else stop), operator.index(step)
    if step == 0:
        raise ValueError("range() arg 3 must not be zero")
    return varying_range(start, stop, step)


def varying_range(start: int, stop: int, step: int) -> Any:
    """While tracing, a `Range`."""
    return range(start, stop, step)


def fixed_range(span: Any) -> range:
    """While tracing, the real range that a `Range` is in this call."""
    return span


class Range:
    """A `range` whose bounds vary. After a break, `self` is a real one."""

    __slots__ = ("start", "step", "stop")

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.start, self.stop, self.step = start, stop, step

    def __len__(self) -> int:
        return max(-((self.start - self.stop) // self.step), 0)

    def __iter__(self) -> Any:
        return iterators.RangeIterator(self.start, self.step, self.__len__())

    def __reversed__(self) -> Any:
        count = self.__len__()
        return iterators.RangeIterator(self.start + (count - 1) * self.step, -self.step, count)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and 0 <= index < self.__len__():
            return self.start + index * self.step
        return fixed_range(self)[index]

    def __contains__(self, item: Any) -> bool:
        if type(item) is not int:
            return item in fixed_range(self)
        steps, off = divmod(item - self.start, self.step)
        return off == 0 and 0 <= steps < self.__len__()

    def __eq__(self, other: object) -> bool:
        return fixed_range(self) == other

    def __repr__(self) -> str:
        return repr(fixed_range(self))
