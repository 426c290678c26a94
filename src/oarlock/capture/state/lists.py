"""Reads and writes the items of lists, sets and deques, own or outside."""

import collections
import operator
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.guards import expr
from oarlock.capture.state import layout, lifetimes
from oarlock.capture.state.autograd import MEMBERS
from oarlock.capture.state.context import Context
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.keys import as_key
from oarlock.capture.state.values import DynamicList, Unread


def original_members(ctx: Context, entry: OutsideObject) -> list[Any]:
    """The keys of a dict, or the items of any other container, as they were before the trace."""
    if entry.original is None:
        entry.original = _read_members(ctx, entry)
    return entry.original


def _read_members(ctx: Context, entry: OutsideObject) -> list[Any]:
    guards, origin = ctx.guards, entry.origin
    base = layout.container_base(type(entry.value))
    members = tuple(base.__iter__(entry.value))
    is_exact = type(entry.value) is base
    if not members:
        size = origin.code if is_exact else guards.call(base.__len__, origin.code)
        guards.require(expr.IsFalse(size), f"{origin.path} is empty")
        return []
    code = origin.code if is_exact else guards.call(base.__iter__, origin.code)
    path = f"keys of {origin.path}" if issubclass(base, dict) else origin.path
    whole = guards.read(expr.TupleOf(code), path)
    if issubclass(base, dict | set) and all(type(member) is str for member in members):
        test = expr.Alike(whole.code, guards.constant(members), guards.constant(operator.eq))
        guards.require(test, f"{path} are the same")
        return list(members)
    lifted = ctx.inputs.lift(whole, members)
    return [as_key(ctx, key) for key in lifted] if issubclass(base, dict | set) else list(lifted)


def unread_part(ctx: Context, items: Any) -> OutsideObject | None:
    """The entry of an outside list whose own items, apart from those appended, are still unread."""
    entry = ctx.heap.outside.get(id(items))
    if entry is None or not issubclass(type(items), list):
        return None
    is_unread = entry.mirror is None or (entry.mirror and type(entry.mirror[0]) is Unread)
    return entry if is_unread else None


def appendable(ctx: Context, items: Any) -> Any:
    """The list to append to. That needs no look at what an outside list already holds."""
    ctx.autograd.before_write(items, MEMBERS)
    if (entry := ctx.heap.outside.get(id(items))) is None:
        return ctx.heap.touch(items)
    ctx.heap.identify(items)
    return ctx.heap.journal(entry, "mirror", lambda: [Unread(entry.origin, items)])


def contents(ctx: Context, items: Any, changing: bool = False, growing: bool = False) -> Any:
    """A container of the trace's own that holds the items, for C methods to work on."""
    if changing:
        ctx.autograd.before_write(items, MEMBERS)
    entry = ctx.heap.outside.get(id(items))
    if entry and not issubclass(type(items), tuple):
        original, base = original_members(ctx, entry), layout.container_base(type(items))
        extra = (items.maxlen,) if base is collections.deque else ()
        if extra:
            ctx.inputs.lift(ctx.guards.attribute(entry.origin, "maxlen"), extra[0])
        if entry.mirror is None and not changing:
            return base(original, *extra)
        if changing:
            for item in original:
                lifetimes.before_overwrite(item)
            ctx.heap.identify(items)
        if base is list:
            items = ctx.heap.journal(entry, "mirror", lambda: [Unread(entry.origin, entry.value)])
            if items and type(items[0]) is Unread:
                items[:1] = original
        else:
            items = ctx.heap.journal(entry, "mirror", lambda: base(original, *extra))
    if not growing and is_growing(ctx, items):
        raise Unsupported("varying-value", "the length of this list depends on a tensor")
    return ctx.heap.touch(items) if changing else items


def is_growing(ctx: Context, items: Any) -> bool:
    if not ctx.heap.has_dynamic_lists or not issubclass(type(items), list):
        return False
    if entry := ctx.heap.outside.get(id(items)):
        items = entry.mirror or []
    return any(type(item) is DynamicList for item in list.__iter__(items))
