"""Merges values that have no common form into a choice among them."""

from typing import Any

from oarlock.capture.control.merger import Merger
from oarlock.capture.control.phi import NOTHING
from oarlock.capture.state import kinds
from oarlock.capture.state.values import (
    Choice,
)
from oarlock.graph import DType, Value
from oarlock.ops import primitives as p

_MOST_OPTIONS = 16


def merge_choices(merger: Merger, a: Any, b: Any) -> Choice:
    join, left, right = merger.join, _options(a), _options(b)
    pairs, places_of_right = _pair_up(merger, left, right)
    join.is_widened |= len(pairs) > len(left)
    most_given = max(len(left), len(right))
    has_error = any(kinds.is_a(option, BaseException) for option in left + right)
    if has_error or len(pairs) > max(_MOST_OPTIONS, most_given):
        raise merger.disagreement("is one of several things")
    if len(pairs) > most_given:
        merger.undecided.append(merger.variable)
    first, second = (
        None if x is NOTHING else side.emit(_index, x, order)
        for side, x, order in zip(
            join.sides, (a, b), (range(len(left)), places_of_right), strict=True
        )
    )
    # Choices that are made together share their index, so that one fork settles them all.
    sources = [x.index if type(x) is Choice else x is NOTHING for x in (a, b)]
    index = join.value(first, second, ("choice", *sources, *places_of_right))
    return Choice(index, tuple(merger.value(*pair) for pair in pairs))


def _options(value: Any) -> tuple[Any, ...]:
    if value is NOTHING:
        return ()
    return value.options if type(value) is Choice else (value,)


def _pair_up(
    merger: Merger, left: tuple[Any, ...], right: tuple[Any, ...]
) -> tuple[list[list[Any]], list[int]]:
    """Pairs the options that are alike, left ones first. Also gives the index of each right one."""
    pairs = [[option, NOTHING] for option in left]
    places = []
    for option in right:
        free = (i for i, pair in enumerate(pairs) if pair[1] is NOTHING)
        place = next((i for i in free if merger.are_alike(pairs[i][0], option)), len(pairs))
        if place == len(pairs):
            pairs.append([NOTHING, NOTHING])
        pairs[place][1] = option
        places.append(place)
    return pairs, places


def _index(value: Any, order: Any) -> Value:
    """The index of the merged option that a value is. Its option `i` has the index `order[i]`."""
    if type(value) is not Choice:
        return p.constant(order[0], DType.INT64)
    if list(order) == list(range(len(order))):
        return value.index
    index = p.constant(order[0], DType.INT64)
    for option, place in enumerate(order[1:], 1):
        index = p.select(p.equal(value.index, option), p.constant(place, DType.INT64), index)
    return index
