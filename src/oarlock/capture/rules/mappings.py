"""The C methods of dicts, and of what shows a dict."""

import collections
import types
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.interpreter.machine import Raised
from oarlock.capture.polyfills import iterators, mappings, opcodes, views
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.attributes import special
from oarlock.capture.rules.containers import expect, stored
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, method, replace, rule
from oarlock.capture.state import dicts, kinds, set_order
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.keys import as_key
from oarlock.capture.state.kinds import is_a
from oarlock.capture.state.objects import lookup

OrderedDict = collections.OrderedDict


add_rule(mappings.stored_keys, lambda ctx, table: tuple(stored(ctx, table)))


@rule(method(dict, "__getitem__"))
def _table_item(ctx: Context, table: Any, key: Any, /) -> Any:
    expect(dict, table)
    if (value := dicts.get_item(ctx, table, as_key(ctx, key))) is not ABSENT:
        return value
    if lookup(ctx, type(table), "__missing__") is not ABSENT:
        return special(ctx, table, "__missing__", key)
    raise Raised(KeyError(key))


@rule(method(dict, "get"))
def _get(ctx: Context, table: Any, key: Any, default: Any = None, /) -> Any:
    expect(dict, table)
    value = dicts.get_item(ctx, table, as_key(ctx, key))
    return default if value is ABSENT else value


@rule(method(dict, "__contains__"))
def _has(ctx: Context, table: Any, key: Any, /) -> bool:
    expect(dict, table)
    return dicts.has_item(ctx, table, as_key(ctx, key))


@rule(method(dict, "__setitem__"), method(OrderedDict, "__setitem__"))
def _put(ctx: Context, table: Any, key: Any, value: Any, /) -> None:
    expect(dict, table)
    dicts.set_item(ctx, table, as_key(ctx, key), value)


@rule(method(dict, "__delitem__"), method(OrderedDict, "__delitem__"))
def _remove(ctx: Context, table: Any, key: Any, /) -> None:
    if not _has(ctx, table, key):
        raise Raised(KeyError(key))
    dicts.delete_item(ctx, table, as_key(ctx, key))


@rule(method(dict, "__len__"))
def _table_length(ctx: Context, table: Any, /) -> int:
    expect(dict, table)
    return len(dicts.keys_of(ctx, table))


def _iterate_table(ctx: Context, step: int, table: Any, /) -> Any:
    keys = tuple(dicts.keys_of(ctx, table))
    return ctx.heap.track(iterators.TableIterator(table, keys, "keys", step))


def _update(ctx: Context, table: Any, /, *args: Any, **named: Any) -> Any:
    """The usual case of `mappings.update`, without a frame."""
    source = args[0] if args else {}
    is_simple = len(args) <= 1 and type(table) is dict and type(source) is dict
    if not is_simple or id(table) in ctx.heap.outside or ctx.autograd.backward_reads:
        return TailCall(mappings.update, (table, *args), named)
    ctx.heap.touch(table).update(dicts.entries_of(ctx, source), **named)
    return None


_TABLE_POLYFILLS = {
    "setdefault": mappings.set_default,
    "pop": mappings.pop,
    "popitem": mappings.pop_item,
    "clear": mappings.clear,
    "fromkeys": mappings.from_keys,
    "move_to_end": mappings.move_to_end,
    "__ior__": mappings.update_in_place,
    "__eq__": mappings.tables_equal,
    "__ne__": mappings.tables_differ,
    "__missing__": mappings.make_default,
}
_COPYING_POLYFILLS = {
    "copy": mappings.copy,
    "__copy__": mappings.copy,
    "__or__": mappings.union,
    "__ror__": mappings.reflected_union,
}
for _base in (dict, OrderedDict, collections.defaultdict):
    for _name in _TABLE_POLYFILLS.keys() & vars(_base):
        replace(method(_base, _name), _TABLE_POLYFILLS[_name])
    for _name in _COPYING_POLYFILLS.keys() & vars(_base):
        replace(method(_base, _name), _COPYING_POLYFILLS[_name], _base)
for _base in (dict, OrderedDict):
    add_rule(method(_base, "update"), _update)
    add_rule(method(_base, "__init__"), _update)
    add_rule_with(method(_base, "__iter__"), _iterate_table, 1)
    add_rule_with(method(_base, "__reversed__"), _iterate_table, -1)
    for _name in ("keys", "values", "items"):
        replace(method(_base, _name), views.TableView, _name)
replace(method(collections.defaultdict, "__init__"), mappings.start_default_dict)


@rule(opcodes.merge_keywords)
def _merge_keywords(ctx: Context, target: Any, source: Any) -> Any:
    if type(source) is not dict or target.keys() & dicts.keys_of(ctx, source):
        return FOLLOW
    return _update(ctx, target, source)


@rule(opcodes.build_dict)
def _build_dict(ctx: Context, /, *items: Any) -> Any:
    return {as_key(ctx, key): value for key, value in zip(items[::2], items[1::2], strict=True)}


add_rule(opcodes.build_keyed_dict, lambda ctx, *items: opcodes.build_keyed_dict(*items))


@rule(opcodes.build_set)
def _build_set(ctx: Context, /, *items: Any) -> Any:
    keys = [as_key(ctx, item) for item in items]
    return set_order.note(ctx, set(keys), set_order.extended(ctx, set(), set.update, [keys]))


@rule(views.table_of)
def _table_of(ctx: Context, view: Any) -> Any:
    return view.table if type(view) in (views.TableView, views.TableProxy) else FOLLOW


@rule(views.kind_of)
def _kind_of(ctx: Context, view: Any) -> Any:
    return view.kind if type(view) is views.TableView else FOLLOW


@rule(types.MappingProxyType)
def _make_proxy(ctx: Context, mapping: Any) -> Any:
    return tail(views.TableProxy, mapping) if is_a(mapping, dict) else FOLLOW


def _on_proxy(ctx: Context, name: str, proxy: Any, /, *args: Any) -> Any:
    """Calls a method of a `mappingproxy` on the dict behind it."""
    entry, table = ctx.heap.outside.get(id(proxy)), kinds.behind(proxy)
    has_new_classes = any(is_a(other.value, type) for other in ctx.heap.journalled.values())
    if entry is None or has_new_classes or type(table) not in (dict, OrderedDict):
        raise Unsupported("outside-state", "a mappingproxy is read")
    origin = ctx.guards.read(
        f"{ctx.guards.constant(kinds.behind)}({entry.origin.code})", entry.origin.path
    )
    return tail(getattr(type(table), name), ctx.inputs.lift(origin, table), *args)


for _name in vars(types.MappingProxyType).keys() & {*vars(dict)} - {*vars(object)}:
    if "or__" not in _name and _name != "__class_getitem__":
        add_rule_with(method(types.MappingProxyType, _name), _on_proxy, _name)
