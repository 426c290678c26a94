"""Merges the items of containers, and the journals of outside objects. None is a missing side."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from oarlock.capture.control.merger import Merger
from oarlock.capture.control.phi import NOTHING, Join
from oarlock.capture.control.tensors import widen_by_links
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import dicts, dynamic_lists, kinds, lists, objects
from oarlock.capture.state.context import Context
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.layout import ObjectSnapshot
from oarlock.capture.state.values import DynamicList, Unread
from oarlock.graph import ListType, Value
from oarlock.ops import primitives as p

_OTHER_ORDER = "is a dict with its keys in different orders"


def are_alike(a: Any, b: Any, left: Any, right: Any) -> bool:
    """Whether one object can stand for two of a class, which have these items."""
    cls = type(a)
    if issubclass(cls, dict | set):
        return kinds.same_atom(tuple(left), tuple(right))
    if issubclass(cls, list) and len(left) != len(right):
        return cls is list and _can_grow([left, right], 0)
    if issubclass(cls, collections.deque) and a.maxlen != b.maxlen:
        return False
    return len(left or ()) == len(right or ())


def merge_items(merger: Merger, cls: type, a: Any, b: Any) -> Any:
    if issubclass(cls, dict):
        keys = list({**(a or {}), **(b or {})})
        if b and not _is_in_order(b, keys):
            raise merger.disagreement(_OTHER_ORDER)
        return {key: _merge_entry(merger, [a, b], key, lambda _: ABSENT) for key in keys}
    if issubclass(cls, set):
        if a is not None and b is not None and set(a) != set(b):
            raise merger.disagreement("is a set with different members")
        return b if a is None else a
    if issubclass(cls, list | collections.deque):
        return _merge_sequences(merger, issubclass(cls, list), a, b)
    return None


def _is_in_order(some: Collection[Any], keys: Iterable[Any]) -> bool:
    return [key for key in keys if key in some] == list(some)


def _merge_entry(merger: Merger, tables: list[Any], key: Any, default: Callable[[Any], Any]) -> Any:
    values = (NOTHING if t is None else t[key] if key in t else default(key) for t in tables)
    return merger.value(*values)


def _merge_sequences(merger: Merger, may_grow: bool, a: Any, b: Any) -> list[Any]:
    given = [items for items in (a, b) if items is not None]
    is_growing = len(given[0]) != len(given[-1]) or any(DynamicList in map(type, x) for x in given)
    start = len(given[0])
    if is_growing:
        starts = range(min(map(len, given)) + 1)
        start = next((start for start in starts if _can_grow(given, start)), -1)
        if not may_grow or start < 0:
            raise merger.disagreement("is a list of unlike items whose length differs")
    head = [merger.value(*(NOTHING if x is None else x[i] for x in (a, b))) for i in range(start)]
    if not is_growing:
        return head
    return [*head, _merge_tails(merger, [None if x is None else x[start:] for x in (a, b)])]


def _can_grow(sides: list[list[Any]], start: int) -> bool:
    """Whether the items from `start` on, of all the lists, fit one list of the graph."""
    tails = [items[start:] for items in sides if items[start:]]
    forms = {dynamic_lists.describe(tail[0]) for tail in tails}
    is_clean = not any(DynamicList in map(type, items[:start]) for items in sides)
    return is_clean and len(forms) == 1 and all(map(dynamic_lists.can_pack, tails))


def _merge_tails(merger: Merger, tails: list[list[Any] | None]) -> DynamicList:
    ctx, join = merger.ctx, merger.join
    packed = {
        side: join.sides[side].emit(
            dynamic_lists.pack, ctx, tail, functools.partial(merger.slot, side)
        )
        for side, tail in enumerate(tails)
        if tail
    }
    first = next(iter(packed.values()))
    if first.columns:
        columns = [
            _merge_tails(merger, [t and [packed[side].columns[i]] for side, t in enumerate(tails)])
            for i in range(len(first.columns))
        ]
        return dynamic_lists.joined(first.kind, columns)
    empty = ListType(first.items.dtype, (None,) * first.items.rank)
    types = {
        "items": empty,
        "provenances": dynamic_lists.PROVENANCES,
        "taped_if": dynamic_lists.FLAGS,
    }
    merged: dict[str, Any] = {
        name: _merge_lists(join, tails, {i: getattr(x, name) for i, x in packed.items()}, type)
        for name, type in types.items()
        if getattr(first, name) is not None
    }
    ctx.heap.has_dynamic_lists = True
    links = frozenset().union(*(spread.links for spread in packed.values()))
    ctx.aliases.link_sites.update(dict.fromkeys(links - ctx.aliases.link_sites.keys(), join.site))
    widen_by_links(join, first.links, links)
    flags: dict[str, Any] = {
        "stop_gradient": all(x.stop_gradient for x in packed.values()),
        "may_be_strided": any(x.may_be_strided for x in packed.values()),
        "may_stop_gradient": any(x.may_stop_gradient for x in packed.values()),
        "may_repeat": any(x.may_repeat for x in packed.values()),
    }
    join.is_widened |= any(getattr(first, name) != flag for name, flag in flags.items())
    return dataclasses.replace(first, links=links, **merged, **flags)


def _merge_lists(
    join: Join, tails: list[list[Any] | None], given: dict[int, Any], empty: ListType
) -> Value:
    """Merges one graph list across the join. `given` has the list of each side that has items."""
    values: list[Value | None] = [None, None]
    for side, tail in enumerate(tails):
        if tail is not None:
            values[side] = given[side] if tail else join.sides[side].emit(p.empty_list, empty)
    return join.value(*values)


def merge_journal(merger: Merger, entry: OutsideObject) -> None:
    """Merges an outside object's journals. A one-sided write is merged with the original value."""
    ctx = merger.ctx
    if entry.fields is not None:
        original: Callable[[Any], Any] = functools.partial(objects.original_field, ctx, entry)
        if kinds.is_a(entry.value, type):
            original = functools.partial(objects.original_class_attribute, ctx, entry.value)
        _merge_writes(merger, entry, entry.fields, _sides(merger, entry.fields), original)
    if entry.written is not None:
        _merge_dict_writes(merger, entry)
    if entry.mirror is not None:
        items = _sides(merger, entry.mirror)
        unread = [type(x) is list and bool(x) and type(x[0]) is Unread for x in items]
        if None not in items and unread[0] != unread[1]:
            side = unread.index(True)
            items[side] = [*lists.original_members(ctx, entry), *items[side][1:]]
        merger.keep(
            entry.mirror, ObjectSnapshot(merge_items(merger, type(entry.mirror), *items), {})
        )


def _sides(merger: Merger, part: Any) -> list[Any]:
    return [
        state and ({} if part is None else merger.state(side, part).items)
        for side, state in enumerate(merger.states)
    ]


def _merge_writes(
    merger: Merger,
    entry: OutsideObject,
    part: Any,
    tables: list[Any],
    original: Callable[[Any], Any],
) -> None:
    merged = {}
    for key in {key: None for table in tables for key in table or ()}:
        name = (
            getattr(key, "fget", key).__name__
            if part is entry.fields and kinds.is_pinned(key)
            else key
        )
        merger.variable = f"`{dicts.item_path(entry.origin, name)}`"
        merged[key] = _merge_entry(merger, tables, key, original)
    merger.keep(part, ObjectSnapshot(merged, {}))


def _merge_dict_writes(merger: Merger, entry: OutsideObject) -> None:
    removed, written = _sides(merger, entry.removed), _sides(merger, entry.written)
    given = [table for table in removed if table is not None]
    everywhere = {key: True for key in given[0] if key in given[-1]}
    if entry.removed is not None:
        merger.keep(entry.removed, ObjectSnapshot(everywhere, {}))
    tables = [
        None if writes is None else {key: ABSENT for key in gone if key not in everywhere} | writes
        for gone, writes in zip(removed, written, strict=True)
    ]

    merged = {key: None for table in tables for key in table or ()}
    for gone, writes in zip(removed, written, strict=True):
        if writes and not _keeps_order(merger.ctx, entry, gone, writes, everywhere, merged):
            raise merger.disagreement(_OTHER_ORDER)

    def original(key: Any) -> Any:
        return ABSENT if key in everywhere else dicts.original_item(merger.ctx, entry, key)

    _merge_writes(merger, entry, entry.written, tables, original)


def _keeps_order(
    ctx: Context,
    entry: OutsideObject,
    removed: Any,
    written: Any,
    all_removed: Any,
    all_written: Any,
) -> bool:
    """Whether the merged journal leaves the keys of one side where its own journal does."""

    def is_appended(key: Any) -> bool:
        return key in all_removed or not dicts.original_has(ctx, entry, key)

    if not all(is_appended(key) for key in removed if key in written):
        return False
    return _is_in_order(written, all_written) or _is_in_order(
        dict.fromkeys(filter(is_appended, written)), all_written
    )
