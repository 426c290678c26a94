"""Reads and writes the entries of dicts, own or outside."""

import collections
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import Guards, Origin, brief
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import layout, lifetimes
from oarlock.capture.state.context import Context
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.keys import is_new, key_code
from oarlock.capture.state.lists import original_members
from oarlock.capture.state.values import GLOBALS, may_be_absent
from oarlock.host.names import LAYER_TABLES


def item_path(origin: Origin, key: Any) -> str:
    owner, dot, last = origin.path.rpartition(".")
    if type(key) is str and last in ("__dict__", *LAYER_TABLES):
        return f"{owner}{dot}{key}"
    if type(key) is str and origin.path in ("kwargs", GLOBALS):
        return key
    return f"{origin.path}[{brief(key)}]"


def _is_plain(entry: OutsideObject) -> bool:
    """Whether `in` and a subscript run no code of a subclass."""
    return type(entry.value) in (dict, collections.OrderedDict)


def _item_form(guards: Guards, entry: OutsideObject, key: str) -> expr.GuardExpr:
    if _is_plain(entry):
        return expr.Item(entry.origin.code, key)
    # Not `__getitem__`, which would call `__missing__`.
    return guards.call(dict.get, entry.origin.code, key, guards.constant(ABSENT))


def original_has(ctx: Context, entry: OutsideObject, key: Any) -> bool:
    if is_new(ctx, key):
        return False
    guards, table = ctx.guards, entry.origin.code
    code, real = key_code(ctx, key)
    is_present = dict.__contains__(entry.value, real)
    words = f"{item_path(entry.origin, real)} {'exists' if is_present else 'does not exist'}"
    if _is_plain(entry):
        implied_by = expr.Item(table, code) if is_present else ""
        guards.require(expr.HasKey(table, code, is_present), words, implied_by)
    else:
        test = guards.call(dict.__contains__, table, code)
        guards.require(test if is_present else expr.IsFalse(test), words)
    return is_present


def original_item(ctx: Context, entry: OutsideObject, key: Any) -> Any:
    if is_new(ctx, key):
        return ABSENT
    code, real = key_code(ctx, key)
    if not dict.__contains__(entry.value, real):
        original_has(ctx, entry, key)
        return ABSENT
    origin = ctx.guards.read(_item_form(ctx.guards, entry, code), item_path(entry.origin, real))
    return ctx.inputs.lift(origin, dict.__getitem__(entry.value, real))


def _journalled_item(ctx: Context, entry: OutsideObject, key: Any) -> Any:
    if entry.written and key in entry.written:
        return ctx.present(entry.written[key])
    return ABSENT if (entry.removed and key in entry.removed) or is_new(ctx, key) else entry


def get_item(ctx: Context, table: Any, key: Any) -> Any:
    """The value of a key that `as_key` gave, or ABSENT."""
    if (entry := ctx.heap.outside.get(id(table))) is None:
        value = ctx.present(dict.get(table, key, ABSENT))
    elif (value := _journalled_item(ctx, entry, key)) is entry:
        value = original_item(ctx, entry, key)
    return ctx.autograd.note_read(table, key, value) if ctx.autograd.open_backwards else value


def has_item(ctx: Context, table: Any, key: Any) -> bool:
    entry = ctx.heap.outside.get(id(table))
    if entry and not ctx.autograd.open_backwards and _journalled_item(ctx, entry, key) is entry:
        return original_has(ctx, entry, key)
    return get_item(ctx, table, key) is not ABSENT


def _is_placeholder(ctx: Context, table: Any, key: Any) -> bool:
    """Whether the key holds a place in the dict only for other paths. It may fork."""
    entry = ctx.heap.outside.get(id(table))
    stored = (entry.written or {}) if entry else table
    is_ordered = id(table) not in ctx.heap.namespaces
    return is_ordered and ctx.present(dict.get(stored, key)) is ABSENT


def _before_overwrite(ctx: Context, table: Any, key: Any) -> None:
    entry = ctx.heap.outside.get(id(table))
    if entry and _journalled_item(ctx, entry, key) is entry:
        lifetimes.before_overwrite(dict.get(table, key))


def set_item(ctx: Context, table: Any, key: Any, value: Any) -> None:
    _before_overwrite(ctx, table, key)
    ctx.autograd.before_write(table, key, value)
    if _is_placeholder(ctx, table, key):  # On this path the key is new, and so goes last.
        delete_item(ctx, table, key)
    if entry := ctx.heap.outside.get(id(table)):
        if not is_new(ctx, key):
            key_code(ctx, key)
        ctx.heap.identify(table)
        table = ctx.heap.journal(entry, "written")
    layout.container_base(type(table)).__setitem__(ctx.heap.touch(table), key, value)


def delete_item(ctx: Context, table: Any, key: Any) -> None:
    _before_overwrite(ctx, table, key)
    ctx.autograd.before_write(table, key, ABSENT)
    if entry := ctx.heap.outside.get(id(table)):
        ctx.heap.identify(table)
        ctx.heap.journal(entry, "written").pop(key, None)
        ctx.heap.journal(entry, "removed")[key] = True
    else:
        layout.container_base(type(table)).__delitem__(ctx.heap.touch(table), key)


def keys_of(ctx: Context, table: Any) -> list[Any]:
    if entry := ctx.heap.outside.get(id(table)):
        kept = [key for key in original_members(ctx, entry) if key not in (entry.removed or ())]
        values = dict.fromkeys(kept) | (entry.written or {})
    else:
        values = layout.items_of(table)
    if sum(may_be_absent(value) for value in values.values()) > 4:
        raise Unsupported("paths-disagree", "too many keys of a dict depend on a tensor")
    return [key for key, value in values.items() if ctx.present(value) is not ABSENT]


def has_entries(ctx: Context, table: Any) -> bool:
    entry = ctx.heap.outside.get(id(table))
    if entry is None or entry.journal() or not dict.__len__(table):
        return bool(keys_of(ctx, table))
    test = ctx.guards.call(dict.__len__, entry.origin.code)
    ctx.guards.require(test, f"{entry.origin.path} is not empty")
    return True


def entries_of(ctx: Context, table: Any) -> dict[Any, Any]:
    return {key: get_item(ctx, table, key) for key in keys_of(ctx, table)}
