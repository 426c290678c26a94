"""The C methods of lists, tuples, sets and deques."""

import collections
import operator
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.polyfills import builtins, containers, iterators, opcodes
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.folding import fold, fold_constants, natively
from oarlock.capture.rules.metadata import as_shape
from oarlock.capture.rules.table import (
    FOLLOW,
    add_rule,
    add_rule_with,
    is_called_by,
    method,
    replace,
    rule,
)
from oarlock.capture.state import dicts, growing, kinds, layout, lists, numbers
from oarlock.capture.state.context import Context, Tail, tail
from oarlock.capture.state.keys import as_key
from oarlock.capture.state.lifting import lift
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicTensor, Varying
from oarlock.host import tensors

OrderedDict, deque = collections.OrderedDict, collections.deque
_SEQUENCES = (list, tuple, deque)
_ITERATORS = {method(base, "__iter__") for base in (*_SEQUENCES, set, frozenset, dict, OrderedDict)}


def members(ctx: Context, iterable: Any, may_grow: bool = False) -> list[Any] | None:
    """The items of an iterable, if getting them runs no code."""
    cls = type(iterable)
    if cls in (range, str, bytes, frozenset) and (
        cls is not range or len(iterable[:100_001]) <= 100_000
    ):
        return list(iterable)
    if issubclass(cls, (*_SEQUENCES, set, dict)) and lookup(ctx, cls, "__iter__") in _ITERATORS:
        return stored(ctx, iterable, may_grow)
    return None


def stored(ctx: Context, container: Any, may_grow: bool = False) -> list[Any]:
    if issubclass(type(container), dict):
        return dicts.keys_of(ctx, container)
    if issubclass(type(container), tuple):
        return list(tuple.__iter__(container))
    if issubclass(type(container), set):
        return list(set.__iter__(_readable_set(ctx, container)))
    expect(kinds.CONTAINERS, container)
    return list(layout.items_of(lists.contents(ctx, container, growing=may_grow)))


def _readable_set(ctx: Context, items: Any) -> Any:
    """The set itself where that will do, since a copy may have its items in another order."""
    own = lists.contents(ctx, items)
    return items if own is items or set.__eq__(own, items) else own


add_rule(containers.items_of, lambda ctx, sequence: tuple(stored(ctx, sequence)))
add_rule(containers.stored_keys, lambda ctx, table: tuple(stored(ctx, table)))


def drained(function: Any, position: int, args: tuple[Any, ...], **kwargs: Any) -> Tail:
    return Tail(builtins.with_items, (function, position, *args), kwargs)


def expect(base: Any, receiver: Any) -> None:
    if not issubclass(type(receiver), base):
        raise will_raise("a container's method is called on something else")


def _as_index(ctx: Context, index: Any) -> Any:
    """A constant int or slice; None if `__index__` has to be asked."""
    index = ctx.resolve(index)
    if type(index) is slice:
        bounds = [
            _as_index(ctx, part) if part is not None else ...
            for part in kinds.parts_of(index) or ()
        ]
        if None in bounds:
            raise Unsupported("tensor-to-python", "a list is sliced by a tensor or an object")
        return slice(*[None if bound is ... else bound for bound in bounds])
    index = numbers.specialize(ctx, index)
    return index if index is not None and kinds.is_constant(index) else None


# What each argument of a method is: a value, an index, a key, a sequence of values or one of
# keys (q). `o` is another set. `!` says that the method changes its receiver.
_SET_OPERATORS = ("and", "or", "xor", "sub")
_SIGNATURES: dict[type, dict[str, str]] = {
    list: {
        "insert": "!iv", "clear": "!", "reverse": "!", "__delitem__": "!i",
        "__imul__": "!i", "__mul__": "i", "__rmul__": "i",
    },
    tuple: {"__mul__": "i", "__rmul__": "i", "__len__": "", "__getnewargs__": ""},
    deque: {
        "append": "!v", "appendleft": "!v", "pop": "!", "popleft": "!", "clear": "!",
        "extend": "!s", "extendleft": "!s", "__iadd__": "!s", "rotate": "!i", "reverse": "!",
        "insert": "!iv", "__setitem__": "!iv", "__delitem__": "!i", "__init__": "!si",
        "__getitem__": "i", "__len__": "", "copy": "", "__copy__": "",
    },
    set: {
        "add": "!k", "discard": "!k", "remove": "!k", "pop": "!", "clear": "!", "__init__": "!q",
        "__contains__": "k", "__len__": "", "copy": "",
        **dict.fromkeys(("update", "difference_update", "intersection_update"), "!qqqq"),
        **dict.fromkeys(("union", "difference", "intersection"), "qqqq"),
        **dict.fromkeys(("issubset", "issuperset", "isdisjoint", "symmetric_difference"), "q"),
        **{f"__{name}__": "o" for name in ("eq", "ne", "lt", "le", "gt", "ge", *_SET_OPERATORS)},
        **{f"__r{name}__": "o" for name in _SET_OPERATORS},
        **{f"__i{name}__": "!o" for name in _SET_OPERATORS},
    },
}  # fmt: skip
_ONE_BY_ONE = {list.extend, list.__iadd__, deque.extend, deque.extendleft, deque.__iadd__}
_ONE_BY_ONE |= {set.update, set.difference_update}


def _native_method(
    ctx: Context, function: Any, signature: str, receiver: Any, /, *args: Any, **kwargs: Any
) -> Any:
    expect(function.__objclass__, receiver)
    roles = signature.removeprefix("!")
    if len(args) > len(roles) or set(kwargs) - {"maxlen"}:
        raise will_raise(f"`{function.__name__}` does not take these arguments")
    real = []
    for position, (role, argument) in enumerate(zip(roles, args, strict=False), 1):
        if role == "i" and argument is not None:
            if (argument := _as_index(ctx, argument)) is None:
                if lookup(ctx, kinds.type_of(args[position - 1]), "__index__") is ABSENT:
                    return NotImplemented if "mul" in function.__name__ else _bad_index()
                return tail(builtins.with_index, function, position, receiver, *args)
        elif role == "k":
            argument = as_key(ctx, argument)
        elif role in "oq" and type(argument) is frozenset:
            pass
        elif role == "o" or (role == "q" and type(argument) is set):
            if not issubclass(type(argument), set | frozenset):
                return NotImplemented
            argument = _readable_set(ctx, argument)
        elif role in "sq":
            if (items := members(ctx, argument)) is None:
                if function in _ONE_BY_ONE:
                    return tail(containers.one_by_one, function, receiver, *args)
                return drained(function, position, (receiver, *args), **kwargs)
            items = [as_key(ctx, key) for key in items] if role == "q" else items
            argument = dict.fromkeys(items) if role == "q" and type(argument) is dict else items
        real.append(argument)
    kwargs = {name: numbers.specialize(ctx, value) for name, value in kwargs.items()}
    if function.__name__ == "__init__" and id(receiver) in ctx.heap.outside:
        raise Unsupported("outside-state", "an older container is initialised again")
    if function.__objclass__ is set and not signature.startswith("!"):
        target = _readable_set(ctx, receiver)
    else:
        target = lists.contents(ctx, receiver, changing=signature.startswith("!"))
    result = natively(function, target, *real, **kwargs)
    return receiver if result is target and signature.startswith("!") else result


def _bad_index() -> Any:
    raise will_raise("an index is not an int")


for _base, _methods in _SIGNATURES.items():
    for _name, _signature in _methods.items():
        add_rule_with(method(_base, _name), _native_method, method(_base, _name), _signature)


@rule(method(list, "append"))
def _append(ctx: Context, items: Any, item: Any, /) -> None:
    expect(list, items)
    list.append(lists.appendable(ctx, items), item)


def _extend(ctx: Context, function: Any, items: Any, more: Any = (), /) -> Any:
    expect(list, items)
    found = members(ctx, more, may_grow=True)
    if function is list.__init__ and found is None:
        return drained(function, 1, (items, more))
    if found is None:
        return tail(containers.one_by_one, function, items, more)
    if lists.is_growing(ctx, found) and function is not list.__init__ and _has_items(ctx, items):
        return tail(containers.one_by_one, function, items, found)
    if function.__name__ == "__init__":
        list.clear(lists.contents(ctx, items, changing=True))
    list.extend(lists.appendable(ctx, items), found)
    return items if function.__name__ == "__iadd__" else None


def _has_items(ctx: Context, items: Any) -> bool:
    return id(items) in ctx.heap.outside or list.__len__(items) > 0


@rule(containers.refill)
def _refill(ctx: Context, items: Any, source: Any) -> None:
    target = lists.contents(ctx, items, changing=True, growing=True)
    list.__setitem__(target, slice(None), source)


for _name in ("extend", "__iadd__", "__init__"):
    add_rule_with(method(list, _name), _extend, method(list, _name))


@rule(method(list, "pop"))
def _pop(ctx: Context, items: Any, /, *index: Any) -> Any:
    if lists.is_growing(ctx, items):
        return tail(containers.pop_at, items, *index)
    return _native_method(ctx, method(list, "pop"), "!i", items, *index)


@rule(method(list, "copy"))
def _copy_list(ctx: Context, items: Any, /) -> Any:
    expect(list, items)
    return stored(ctx, items, may_grow=True)


@rule(method(list, "__len__"))
def _list_length(ctx: Context, items: Any, /) -> Any:
    expect(list, items)
    if lists.is_growing(ctx, items):
        return growing.length(ctx, stored(ctx, items, may_grow=True))
    if entry := lists.unread_part(ctx, items):
        origin = ctx.guards.read(f"list.__len__({entry.origin.code})", f"len({entry.origin.path})")
        count = numbers.size_of(ctx, lift(ctx, origin, list.__len__(items)))
        return numbers.integer(count + (len(entry.mirror) - 1 if entry.mirror else 0))
    return list.__len__(lists.contents(ctx, items))


def _item(ctx: Context, function: Any, items: Any, index: Any, /) -> Any:
    expect(function.__objclass__, items)
    is_int = kinds.type_of(index) is int
    is_late = numbers.is_late(ctx, index)
    if is_int and (is_late or lists.is_growing(ctx, items)):
        return growing.item(ctx, stored(ctx, items, may_grow=True), index)
    if lists.is_growing(ctx, items) and type(index) is slice:
        is_whole = index == slice(None)
        return (
            stored(ctx, items, may_grow=True)
            if is_whole
            else tail(containers.part_of, items, index)
        )
    entry = lists.unread_part(ctx, items)
    if entry and is_int:
        added, hint = (entry.mirror or [None])[1:], getattr(index, "hint", index)
        if type(index) is int and -len(added) <= index < 0:
            return added[index]
        if not added and -list.__len__(items) <= hint < list.__len__(items):
            code, path = numbers.origin_of(ctx, index) if type(index) is Varying else (hint, hint)
            read = f"list.__getitem__({entry.origin.code}, {code})"
            origin = ctx.guards.read(read, f"{entry.origin.path}[{path}]")
            return lift(ctx, origin, list.__getitem__(items, hint))
    if type(index) is Varying and type(items) is tuple and all(map(kinds.is_scalar, items)):
        return fold(ctx, operator.getitem, (items, index), {})
    return _native_method(ctx, function, "i", items, index)


@rule(method(list, "__setitem__"))
def _set_list_item(ctx: Context, items: Any, index: Any, value: Any, /) -> Any:
    is_late = numbers.is_late(ctx, index)
    if kinds.type_of(index) is int and (is_late or lists.is_growing(ctx, items)):
        return tail(containers.set_at, items, index, value)
    signature = "!is" if type(index) is slice else "!iv"
    return _native_method(ctx, method(list, "__setitem__"), signature, items, index, value)


def _concatenate(ctx: Context, base: Any, items: Any, more: Any, /) -> Any:
    if not issubclass(type(more), base):
        return NotImplemented
    if lists.is_growing(ctx, more):
        return tail(containers.one_by_one, list.__iadd__, stored(ctx, items, True), more)
    return base(stored(ctx, items, base is list) + stored(ctx, more, base is list))


def _compare(ctx: Context, bases: Any, test: Any, a: Any, b: Any, /) -> Any:
    if not issubclass(type(b), bases):
        return NotImplemented
    left, right = tuple(stored(ctx, a)), tuple(stored(ctx, b))
    if kinds.is_constant(left) and kinds.is_constant(right):
        return natively(test, left, right)
    # Where the shapes turn out equal, Paddle hands back the tensor, and a view of it does as well.
    if is_called_by(ctx, "reshape") and any(numbers.is_late(ctx, size) for size in (*left, *right)):
        return [getattr(x, "size", x) for x in left] == [getattr(x, "size", x) for x in right]
    return tail(containers.compare_sequences, test, left, right)


def _search(ctx: Context, name: str, polyfill: Any, items: Any, /, *args: Any) -> Any:
    if name != "remove":
        result = fold_constants(ctx, getattr(list, name), stored(ctx, items), *args)
        if result is not NotImplemented:
            return result
    return tail(polyfill, items, *args)


def _iterate(ctx: Context, base: Any, items: Any, /) -> Any:
    expect(base, items)
    length, item_at = method(base, "__len__"), method(base, "__getitem__")
    return ctx.heap.own(iterators.SequenceIterator(items, length, item_at))


for _base in _SEQUENCES:
    add_rule_with(method(_base, "__iter__"), _iterate, _base)
    add_rule_with(
        method(_base, "__contains__"), _search, "__contains__", containers.sequence_contains
    )
    for _name in ("index", "count", "remove"):
        if _name in vars(_base):
            add_rule_with(method(_base, _name), _search, _name, getattr(containers, _name))
    for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
        add_rule_with(method(_base, f"__{_name}__"), _compare, _base, getattr(operator, _name))
for _base in (list, tuple):
    add_rule_with(method(_base, "__getitem__"), _item, method(_base, "__getitem__"))
    add_rule_with(method(_base, "__add__"), _concatenate, _base)
for _base in (list, deque):
    replace(method(_base, "__reversed__"), iterators.Reversed)
replace(method(list, "sort"), containers.sort)


@rule(method(set, "__iter__"))
def _iterate_set(ctx: Context, items: Any, /) -> Any:
    return ctx.heap.own(iterators.TableIterator(items, tuple(stored(ctx, items)), "set"))


# `paddle.Size` is a list whose own methods take only real ints.


def _on_shape(ctx: Context, name: str, shape: Any, other: Any, /) -> Any:
    if name in ("__add__", "__radd__"):
        if not issubclass(type(other), list | tuple):
            return NotImplemented
        parts = stored(ctx, shape), stored(ctx, other)
        result = parts[0] + parts[1] if name == "__add__" else parts[1] + parts[0]
        if any(kinds.type_of(size) is not int for size in result):
            return _foreign_sum(ctx, name, result)
    elif name == "__getitem__":
        result = _item(ctx, method(list, name), shape, other)
    else:
        result = _native_method(ctx, method(list, name), "i", shape, other)
    is_item = name == "__getitem__" and type(other) is not slice
    return as_shape(result) if type(result) is list and not is_item else result


def _foreign_sum(ctx: Context, name: str, items: list[Any]) -> Any:
    """Shapes are often joined with tensors or None. An example shows what Paddle makes of that."""
    example = natively(getattr(tensors.Size([1]), name), [None])
    return as_shape(items) if type(example) is tensors.Size else items


for _name in ("__getitem__", "__add__", "__radd__", "__mul__", "__rmul__"):
    if _name in vars(tensors.Size):
        add_rule_with(method(tensors.Size, _name), _on_shape, _name)
for _name in ("eq", "ne"):
    _slot = method(tensors.Size, f"__{_name}__")
    add_rule_with(_slot, _compare, list | tuple, getattr(operator, _name))
replace(method(tensors.Size, "numel"), builtins.prod)


@rule(tensors.Size)
def _make_shape(ctx: Context, sizes: Any = (), /) -> Any:
    found = members(ctx, sizes)
    if found is None or any(kinds.type_of(size) is not int for size in found):
        return fold(ctx, tensors.Size, (sizes,), {})
    return as_shape(found)


@rule(opcodes.unpack)
def _unpack(ctx: Context, iterable: Any, before: int, after: int | None) -> Any:
    if after is None and (type(iterable) is SymbolicTensor or lists.is_growing(ctx, iterable)):
        return tail(opcodes.unpack_sized, iterable, before)
    items = members(ctx, iterable) if after is None else None
    return FOLLOW if items is None or len(items) != before else tuple(items)
