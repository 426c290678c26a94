"""Generates the sorting of a row of 64-bit keys, together with the places that they came from.

Eager's order of equal elements is an accident of the GNU C++ library's introsort, introselect and
heaps, and programs come to depend on it. These routines leave every element where those would,
but take far fewer branches on the data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from oarlock.graph import DType
from oarlock.llvm.builder import WORD, Flag, Function, Index, Int, Module, least
from oarlock.llvm.vectors import Pointer, Span, Vector

_LEAF = 16  # Introsort leaves so many elements to an insertion sort,
_LAST_FEW = 3  # and introselect so many.
_SCAN_WIDTH = 16

Element: TypeAlias = tuple[Int, Int]


class Row(NamedTuple):
    """The addresses of a row's keys and places. `work` has room for twice the row."""

    keys: Int
    places: Int
    work: Int
    is_stable: bool

    @property
    def function(self) -> Function:
        return self.keys.function

    def after(self, count: Index) -> Row:
        return self._replace(keys=self.keys + count * WORD, places=self.places + count * WORD)

    def read(self, at: Index) -> Element:
        return self.keys[at], self.places[at]

    def write(self, at: Index, element: Element) -> None:
        self.keys[at], self.places[at] = element

    def swap(self, a: Index, b: Index) -> None:
        first, second = self.read(a), self.read(b)
        self.write(a, second)
        self.write(b, first)

    def precedes(self, a: Element, b: Element) -> Flag:
        is_less = a[0] < b[0]
        return is_less | (a[0].equals(b[0]) & (a[1] < b[1])) if self.is_stable else is_less

    def run(self, routine: Callable[..., Int | None], *numbers: Index) -> Int:
        """Calls `routine(self, *numbers)`, whose code a module holds once."""
        function = self.function
        name = function.module.once(_routine, routine, self.is_stable, len(numbers))
        return function.call(name, *self[:3], *numbers)


def _routine(module: Module, body: Callable[..., Int | None], is_stable: bool, count: int) -> str:
    function = module.function(module.fresh_name(body.__name__), ["i64"] * (3 + count))
    keys, places, work, *numbers = function.integers()
    result = body(Row(keys, places, work, is_stable), *numbers)
    function.ret(0 if result is None else result)
    return function.name


def _words(address: Int) -> Pointer:
    return Pointer(address.function, DType.INT64, address.pointer())


def _most_depth(row: Row, size: Index) -> Index:
    return 2 * (63 - row.function.integer(size).leading_zeros())


def sort(row: Row, size: Index) -> None:
    row.run(_introsort, size, _most_depth(row, size))


def _introsort(row: Row, size: Int, depth: Int) -> None:
    function = row.function

    def split(size: Int, depth: Int) -> list[Index]:
        with function.when(depth.equals(0)):
            sort_least(row, size, size)
            function.ret()
        cut = row.run(_partition, size)
        function.call(function.name, *row.after(cut)[:3], size - cut, depth - 1)
        return [cut, depth - 1]

    size, _ = function.while_carried([size, depth], lambda size, _: size > _LEAF, split)
    row.run(_sort_few, size)


def select(row: Row, size: Index, nth: Index) -> None:
    """Puts the `nth` element in its place, after all that precede it."""
    row.run(_introselect, size, nth)


def _introselect(row: Row, size: Int, nth: Int) -> None:
    function = row.function

    def narrow(first: Int, last: Int, depth: Int) -> list[Index]:
        part = row.after(first)
        with function.when(depth.equals(0)):
            part.run(_heap_of_least, last - first, nth + 1 - first)
            row.swap(first, nth)
            function.ret()
        cut = first + part.run(_partition, last - first)
        is_beyond = cut <= nth
        return [is_beyond.select(cut, first), is_beyond.select(last, cut), depth - 1]

    start: list[Index] = [0, size, _most_depth(row, size)]
    first, last, _ = function.while_carried(start, lambda a, b, _: b - a > _LAST_FEW, narrow)
    row.after(first).run(_sort_few, last - first)


def _partition(row: Row, size: Int) -> Int:
    """Hoare's partition around a median of three. It first lists where its two scans stop."""
    function = row.function
    low, middle, high = 1, size // 2, size - 1
    a, b, c = row.read(low), row.read(middle), row.read(high)
    a_c, b_c = row.precedes(a, c), row.precedes(b, c)
    rising = b_c.select(middle, a_c.select(high, low))
    row.swap(0, row.precedes(a, b).select(rising, a_c.select(low, b_c.select(high, middle))))
    pivot, lefts, rights = row.read(0), row.work, row.work + size * WORD
    rights[0] = 0  # The pivot stops the scan from the right,

    def note(at: Index, counts: list[Int]) -> list[Int]:
        element = row.read(at)
        lefts[counts[0]] = rights[counts[1]] = at
        stops = ~row.precedes(element, pivot), ~row.precedes(pivot, element)
        return [count + stop.select(1, 0) for count, stop in zip(counts, stops, strict=True)]

    ends = function.for_carried(1, size, 1, [function.integer(0), function.integer(1)], note)
    lefts[ends[0]] = size  # and the end that from the left.

    def exchange(left: Int, right: Int, _: Int) -> list[Index]:
        a, b = lefts[left], rights[right]
        row.swap(a, b)
        return [left + 1, right - 1, b]

    start: list[Index] = [0, ends[1] - 1, size]
    left, _, swapped = function.while_carried(start, lambda a, b, _: lefts[a] < rights[b], exchange)
    return function.integer(least(lefts[left], swapped))


def _sort_few(row: Row, size: Int) -> None:
    """A stable sort of a few elements by rank. It gives the order of an insertion sort."""
    function, span = row.function, Span(_LEAF, size)
    function.ret_if(size < 2, 0)
    keys, places = (_words(address).load(span) for address in (row.keys, row.places))
    copy = row._replace(keys=row.work, places=row.work + size * WORD)
    _words(copy.keys).store(keys, span)
    _words(copy.places).store(places, span)
    filled = (function.integer(1) << size) - 1

    def move(at: Index) -> None:
        key, place = element = copy.read(at)
        if row.is_stable:
            earlier = (places < Vector.of(place)).bits()
        else:
            earlier = (function.integer(1) << at) - 1
        ties = keys.equals(Vector.of(key)).bits() & earlier
        before = (keys < Vector.of(key)).bits() + ties
        row.write((before & filled).count_ones(), element)

    function.for_range(0, size, 1, move)


def sort_least(row: Row, size: Index, count: Index) -> None:
    """Sorts the `count` least elements into the first places, by way of a heap."""
    row.run(_heap_of_least, size, count)
    row.function.for_range(1, count, 1, lambda done: _replace_top(row, count - done, count - done))


def _heap_of_least(row: Row, size: Int, count: Int) -> None:
    function, parents = row.function, count // 2

    def build(done: Index) -> None:
        at = parents - 1 - done
        row.run(_sift, count, at, *row.read(at))

    def offer(at: Index) -> None:
        with function.when(row.precedes(row.read(at), row.read(0))):
            _replace_top(row, count, at)

    def scan(first: Index) -> None:
        keys = _words(row.after(first).keys).load(Span(_SCAN_WIDTH, _SCAN_WIDTH))
        bits = (keys < Vector.of(row.keys[0])).bits()
        function.while_carried(
            [bits], lambda bits: bits.differs(0), lambda bits: offer_one(first, bits)
        )

    def offer_one(first: Index, bits: Int) -> list[Index]:
        offer(first + bits.trailing_zeros())
        return [bits & (bits - 1)]

    function.for_range(0, parents, 1, build)
    whole = size - (size - count) % _SCAN_WIDTH
    function.for_range(count, whole, _SCAN_WIDTH, scan)
    function.for_range(whole, size, 1, offer)


def _replace_top(row: Row, size: Index, at: Index) -> None:
    """Swaps the top of a heap of this size with an element outside it."""
    element = row.read(at)
    row.write(at, row.read(0))
    row.run(_sift, size, 0, *element)


def _sift(row: Row, size: Int, top: Int, key: Int, place: Int) -> None:
    """Fills a hole in a heap: the hole sinks to the bottom, and the element rises from there."""
    function = row.function

    def sink(hole: Int) -> list[Index]:
        left = 2 * hole + 1
        right = least(left + 1, size - 1)
        child = row.precedes(row.read(right), row.read(left)).select(left, right)
        row.write(hole, row.read(child))
        return [child]

    def parent(hole: Int) -> Int:
        return (hole > top).select((hole - 1) // 2, top)

    def rises(hole: Int) -> Flag:
        return (hole > top) & row.precedes(row.read(parent(hole)), (key, place))

    def rise(hole: Int) -> list[Index]:
        row.write(hole, row.read(above := parent(hole)))
        return [above]

    bottom = function.while_carried([top], lambda hole: 2 * hole + 1 < size, sink)
    row.write(function.while_carried(bottom, rises, rise)[0], (key, place))
