"""How a rule gets the items of a builtin container."""

import collections
from typing import Any

from oarlock.capture.breaks import will_raise
from oarlock.capture.polyfills import builtins, opcodes
from oarlock.capture.rules.table import FOLLOW, method, rule
from oarlock.capture.state import dicts, kinds, layout, lists, set_order
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicTensor

OrderedDict, deque = collections.OrderedDict, collections.deque
SEQUENCES = (list, tuple, deque)
_ITERATORS = {method(base, "__iter__") for base in (*SEQUENCES, set, frozenset, dict, OrderedDict)}
_LONGEST_RANGE = 100_000


def members(ctx: Context, iterable: Any, may_grow: bool = False) -> list[Any] | None:
    """The items of an iterable, if getting them runs no code."""
    cls = type(iterable)
    if cls in (str, bytes, frozenset) or (cls is range and not iterable[_LONGEST_RANGE:]):
        return list(iterable)
    if issubclass(cls, (*SEQUENCES, set, dict)) and lookup(ctx, cls, "__iter__") in _ITERATORS:
        return stored(ctx, iterable, may_grow)
    return None


def stored(ctx: Context, container: Any, may_grow: bool = False) -> list[Any]:
    if issubclass(type(container), dict):
        return dicts.keys_of(ctx, container)
    if issubclass(type(container), tuple):
        return list(tuple.__iter__(container))
    if issubclass(type(container), set):
        present = readable_set(ctx, container)
        set_order.refuse_unknown_order(container, present)
        return list(set.__iter__(present))
    expect(kinds.CONTAINERS, container)
    return list(layout.items_of(lists.contents(ctx, container, growing=may_grow)))


def readable_set(ctx: Context, items: Any) -> Any:
    """The set to read: itself if possible, since a copy may have its items in another order."""
    expect(set, items)
    present = lists.contents(ctx, items)
    return items if present is items or set.__eq__(present, items) else present


def drained(function: Any, position: int, args: tuple[Any, ...], **kwargs: Any) -> TailCall:
    """The same call, once the iterable at `position` has been made a list."""
    return TailCall(builtins.with_items, (function, position, *args), kwargs)


def expect(base: Any, receiver: Any) -> None:
    if not issubclass(type(receiver), base):
        raise will_raise("a container's method is called on something else")


@rule(opcodes.unpack)
def _unpack(ctx: Context, iterable: Any, before: int, after: int | None) -> Any:
    if after is None and (type(iterable) is SymbolicTensor or lists.is_growing(ctx, iterable)):
        return tail(opcodes.unpack_sized, iterable, before)
    items = members(ctx, iterable) if after is None else None
    return FOLLOW if items is None or len(items) != before else tuple(items)
