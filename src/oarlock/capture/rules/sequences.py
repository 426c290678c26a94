"""The C methods of lists, tuples and deques that compare items, or that need not read them all.

A list may be one from outside that is only appended to, or one whose length only the graph knows.
`paddle.Size` is a list whose own methods take only real ints.
"""

import collections
import operator
from typing import Any

from oarlock.capture.polyfills import builtins, iterators, sequences
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.container_methods import (
    INDEX,
    VALUE,
    VALUES,
    changing,
    reading,
    run_method,
)
from oarlock.capture.rules.containers import SEQUENCES, drained, expect, members, stored
from oarlock.capture.rules.folding import fold, fold_constants, natively
from oarlock.capture.rules.metadata import as_shape
from oarlock.capture.rules.table import add_rule, add_rule_with, method, replace, rule
from oarlock.capture.state import dynamic_lists, kinds, lists, numbers
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.values import SymbolicScalar
from oarlock.host import tensors

add_rule(sequences.items_of, lambda ctx, sequence: tuple(stored(ctx, sequence)))


@rule(method(list, "append"))
def _append(ctx: Context, items: Any, value: Any, /) -> None:
    expect(list, items)
    list.append(lists.appendable(ctx, items), value)


@rule(method(list, "__init__"))
def _start(ctx: Context, items: Any, source: Any = (), /) -> Any:
    expect(list, items)
    if (initial := members(ctx, source, may_grow=True)) is None:
        return drained(list.__init__, 1, (items, source))
    list.clear(lists.contents(ctx, items, changing=True))
    list.extend(lists.appendable(ctx, items), initial)
    return None


def _extend(ctx: Context, function: Any, items: Any, more: Any, /) -> Any:
    expect(list, items)
    if (added := members(ctx, more, may_grow=True)) is None:
        return tail(sequences.one_by_one, function, items, more)
    if lists.is_growing(ctx, added) and _has_items(ctx, items):
        return tail(sequences.one_by_one, function, items, added)
    list.extend(lists.appendable(ctx, items), added)
    return items if function is list.__iadd__ else None


add_rule_with(list.extend, _extend, list.extend)
add_rule_with(list.__iadd__, _extend, list.__iadd__)


def _has_items(ctx: Context, items: Any) -> bool:
    return id(items) in ctx.heap.outside or list.__len__(items) > 0


@rule(sequences.refill)
def _refill(ctx: Context, items: Any, source: Any) -> None:
    target = lists.contents(ctx, items, changing=True, growing=True)
    list.__setitem__(target, slice(None), source)


@rule(method(list, "pop"))
def _pop(ctx: Context, items: Any, /, *index: Any) -> Any:
    if lists.is_growing(ctx, items):
        return tail(sequences.pop_at, items, *index)
    return run_method(ctx, method(list, "pop"), changing(INDEX), items, *index)


@rule(method(list, "copy"))
def _copy_list(ctx: Context, items: Any, /) -> Any:
    expect(list, items)
    return stored(ctx, items, may_grow=True)


@rule(method(list, "__len__"))
def _list_length(ctx: Context, items: Any, /) -> Any:
    expect(list, items)
    if lists.is_growing(ctx, items):
        return dynamic_lists.length(ctx, stored(ctx, items, may_grow=True))
    if entry := lists.unread_part(ctx, items):
        origin = ctx.guards.read(f"list.__len__({entry.origin.code})", f"len({entry.origin.path})")
        count = numbers.size_of(ctx, ctx.inputs.lift(origin, list.__len__(items)))
        return numbers.integer(count + (len(entry.mirror) - 1 if entry.mirror else 0))
    return list.__len__(lists.contents(ctx, items))


def item(ctx: Context, function: Any, items: Any, index: Any, /) -> Any:
    expect(function.__objclass__, items)
    is_int, is_growing = kinds.type_of(index) is int, lists.is_growing(ctx, items)
    if is_int and (is_growing or numbers.is_late(ctx, index)):
        return dynamic_lists.item(ctx, stored(ctx, items, may_grow=True), index)
    if is_growing and type(index) is slice:
        if index == slice(None):
            return stored(ctx, items, may_grow=True)
        return tail(sequences.part_of, items, index)
    entry = lists.unread_part(ctx, items) if is_int else None
    if entry and (value := _unread_item(ctx, entry, index)) is not ABSENT:
        return value
    if type(index) is SymbolicScalar and type(items) is tuple and all(map(kinds.is_scalar, items)):
        return fold(ctx, operator.getitem, (items, index), {})
    return run_method(ctx, function, reading(INDEX), items, index)


def _unread_item(ctx: Context, entry: OutsideObject, index: Any) -> Any:
    """One item of a list from outside, if that needs no guard on the others; or else ABSENT."""
    appended, hint = entry.mirror[1:] if entry.mirror else [], getattr(index, "hint", index)
    if type(index) is int and -len(appended) <= index < 0:
        return appended[index]
    count = list.__len__(entry.value)
    if appended or not -count <= hint < count:
        return ABSENT
    code, path = numbers.origin_of(ctx, index) if type(index) is SymbolicScalar else (hint, hint)
    read = f"list.__getitem__({entry.origin.code}, {code})"
    origin = ctx.guards.read(read, f"{entry.origin.path}[{path}]")
    return ctx.inputs.lift(origin, list.__getitem__(entry.value, hint))


@rule(method(list, "__setitem__"))
def _set_list_item(ctx: Context, items: Any, index: Any, value: Any, /) -> Any:
    is_late = numbers.is_late(ctx, index)
    if kinds.type_of(index) is int and (is_late or lists.is_growing(ctx, items)):
        return tail(sequences.set_at, items, index, value)
    signature = changing(INDEX, VALUES if type(index) is slice else VALUE)
    return run_method(ctx, method(list, "__setitem__"), signature, items, index, value)


def _concatenate(ctx: Context, base: Any, items: Any, more: Any, /) -> Any:
    if not issubclass(type(more), base):
        return NotImplemented
    if lists.is_growing(ctx, more):
        return tail(sequences.one_by_one, list.__iadd__, stored(ctx, items, may_grow=True), more)
    return base(stored(ctx, items, base is list) + stored(ctx, more, base is list))


def compare(ctx: Context, bases: Any, test: Any, a: Any, b: Any, /) -> Any:
    if not issubclass(type(b), bases):
        return NotImplemented
    left, right = tuple(stored(ctx, a)), tuple(stored(ctx, b))
    if kinds.is_constant(left) and kinds.is_constant(right):
        return natively(test, left, right)
    return tail(sequences.compare_sequences, test, left, right)


def _search(ctx: Context, name: str, polyfill: Any, items: Any, /, *args: Any) -> Any:
    if name != "remove":
        result = fold_constants(ctx, getattr(list, name), stored(ctx, items), *args)
        if result is not NotImplemented:
            return result
    return tail(polyfill, items, *args)


def _iterate(ctx: Context, base: Any, items: Any, /) -> Any:
    expect(base, items)
    length, item_at = method(base, "__len__"), method(base, "__getitem__")
    return ctx.heap.track(iterators.SequenceIterator(items, length, item_at))


def _iterate_deque(ctx: Context, step: int, items: Any, /) -> Any:
    expect(collections.deque, items)
    return ctx.heap.track(iterators.DequeIterator(items, tuple(stored(ctx, items)), step))


add_rule_with(method(collections.deque, "__iter__"), _iterate_deque, 1)
add_rule_with(method(collections.deque, "__reversed__"), _iterate_deque, -1)
for _base in SEQUENCES:
    add_rule_with(
        method(_base, "__contains__"), _search, "__contains__", sequences.sequence_contains
    )
    for _name in ("index", "count", "remove"):
        if _name in vars(_base):
            add_rule_with(method(_base, _name), _search, _name, getattr(sequences, _name))
    for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
        add_rule_with(method(_base, f"__{_name}__"), compare, _base, getattr(operator, _name))
for _base in (list, tuple):
    add_rule_with(method(_base, "__iter__"), _iterate, _base)
    add_rule_with(method(_base, "__getitem__"), item, method(_base, "__getitem__"))
    add_rule_with(method(_base, "__add__"), _concatenate, _base)
replace(method(list, "__reversed__"), iterators.Reversed, list.__len__, list.__getitem__)
replace(method(list, "sort"), sequences.sort)


def _join(ctx: Context, name: str, shape: Any, other: Any, /) -> Any:
    if not issubclass(type(other), list | tuple):
        return NotImplemented
    dims, others = stored(ctx, shape), stored(ctx, other)
    joined = dims + others if name == "__add__" else others + dims
    if all(kinds.type_of(size) is int for size in joined):
        return as_shape(joined)
    # Shapes are often joined with tensors or None. An example shows what Paddle makes of that.
    example = natively(getattr(tensors.Size([1]), name), [None])
    return as_shape(joined) if type(example) is tensors.Size else joined


def _repeat(ctx: Context, name: str, shape: Any, count: Any, /) -> Any:
    result = run_method(ctx, method(list, name), reading(INDEX), shape, count)
    return as_shape(result) if type(result) is list else result


def _subscript(ctx: Context, name: str, shape: Any, index: Any, /) -> Any:
    result = item(ctx, method(list, name), shape, index)
    return as_shape(result) if type(index) is slice and type(result) is list else result


_METHODS = {
    "__add__": _join,
    "__radd__": _join,
    "__mul__": _repeat,
    "__rmul__": _repeat,
    "__getitem__": _subscript,
}
for _name, _rule in _METHODS.items():
    if _name in vars(tensors.Size):
        add_rule_with(method(tensors.Size, _name), _rule, _name)
for _name in ("eq", "ne"):
    _slot = method(tensors.Size, f"__{_name}__")
    add_rule_with(_slot, compare, list | tuple, getattr(operator, _name))
replace(method(tensors.Size, "numel"), builtins.prod)


@rule(tensors.Size)
def _make_shape(ctx: Context, sizes: Any = (), /) -> Any:
    dims = members(ctx, sizes)
    if dims is None or any(kinds.type_of(size) is not int for size in dims):
        return fold(ctx, tensors.Size, (sizes,), {})
    return as_shape(dims)
