"""Reads and writes items, fields and class attributes, of own and of outside objects."""

import collections
import threading
import types
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, late_reads, layout, numbers
from oarlock.capture.state.context import Context
from oarlock.capture.state.guards import brief
from oarlock.capture.state.heap import Outside
from oarlock.capture.state.lifting import lift, pin, trust
from oarlock.capture.state.values import (
    Choice,
    Origin,
    Spread,
    SymbolicTensor,
    TensorName,
    Unread,
    Varying,
)

GLOBALS = "<globals>"


def present(ctx: Context, value: Any) -> Any:
    """Settles whether there is a value at all."""
    return ctx.resolve(value) if _may_be_absent(value) else value


def _may_be_absent(value: Any) -> bool:
    return type(value) is Choice and any(option is ABSENT for option in value.options)


# Dicts


def as_key(ctx: Context, key: Any) -> Any:
    """The key as a real dict can hash and compare it, with no code of the user's."""
    if type(key) is str:
        return key
    key = ctx.resolve(key)
    if type(key) is Varying:
        return numbers.specialize(ctx, key)
    if type(key) is TensorName:
        raise Unsupported("varying-value", "the name of a tensor is a key")
    if kinds.is_atom(key) or kinds.is_pinned(key):
        return key
    cls = type(key)
    if cls is SymbolicTensor or all(
        lookup(ctx, cls, name) is getattr(object, name) for name in ("__hash__", "__eq__")
    ):
        ctx.heap.identify(key)
        return key
    if (
        lookup(ctx, cls, "__hash__") is tuple.__hash__
        and (parts := kinds.parts_of(key)) is not None
    ):
        return kinds.assemble(cls, [as_key(ctx, part) for part in parts])
    if lookup(ctx, cls, "__hash__") is None:
        raise Unsupported("raises", f"a {cls.__name__} cannot be a key")
    raise Unsupported("unknown-function", f"a {cls.__name__} is a key, and has its own `__hash__`")


def _is_new(ctx: Context, key: Any) -> bool:
    """Whether the key holds an object made in this call, so that no older container has it."""
    if type(key) is tuple:
        return any(_is_new(ctx, part) for part in key)
    if type(key) is SymbolicTensor:
        return not key.origin and not key.storage.links
    return ctx.heap.is_mutable(key)


def _key_code(ctx: Context, key: Any) -> tuple[str, Any]:
    """An expression for a key of an outside container, and the real key."""
    if kinds.is_constant(key):
        return ctx.guards.constant(key), key
    if type(key) is SymbolicTensor and key.origin:
        return key.origin.code, next(real for real, t in ctx.input_tensors.values() if t is key)
    if type(key) is tuple:
        codes, parts = zip(*(_key_code(ctx, part) for part in key), strict=True)
        return f"({', '.join(codes)},)", parts
    if entry := ctx.heap.entry(key):
        return entry.origin.code, key
    raise Unsupported("outside-state", "a key of an older container may or may not be in it")


def item_path(origin: Origin, key: Any) -> str:
    owner, dot, last = origin.path.rpartition(".")
    if type(key) is str and last in ("__dict__", "_parameters", "_sub_layers", "_buffers"):
        return f"{owner}{dot}{key}"
    if type(key) is str and origin.path in ("kwargs", GLOBALS):
        return key
    return f"{origin.path}[{brief(key)}]"


def _dict_code(entry: Outside, method: str, key: str) -> str:
    code = entry.origin.code
    if type(entry.value) in (dict, collections.OrderedDict):
        return f"{code}[{key}]" if method == "__getitem__" else f"{key} in {code}"
    # Not `__getitem__`, which would call `__missing__`.
    return (
        f"dict.get({code}, {key}, dict)"
        if method == "__getitem__"
        else f"dict.{method}({code}, {key})"
    )


def _original_has(ctx: Context, entry: Outside, key: Any) -> bool:
    code, real = _key_code(ctx, key)
    found, test = dict.__contains__(entry.value, real), _dict_code(entry, "__contains__", code)
    words = f"{item_path(entry.origin, real)} {'exists' if found else 'does not exist'}"
    if found and type(entry.value) in (dict, collections.OrderedDict):
        ctx.guards.require(test, words, implied_by=_dict_code(entry, "__getitem__", code))
    else:
        ctx.guards.require(test if found else f"not {test}", words)
    return found


def original_item(ctx: Context, entry: Outside, key: Any) -> Any:
    if _is_new(ctx, key):
        return ABSENT
    code, real = _key_code(ctx, key)
    if not dict.__contains__(entry.value, real):
        _original_has(ctx, entry, key)
        return ABSENT
    origin = ctx.guards.read(_dict_code(entry, "__getitem__", code), item_path(entry.origin, real))
    return lift(ctx, origin, dict.__getitem__(entry.value, real))


def _journalled_item(ctx: Context, entry: Outside, key: Any) -> Any:
    if entry.written and key in entry.written:
        return present(ctx, entry.written[key])
    return ABSENT if (entry.removed and key in entry.removed) or _is_new(ctx, key) else entry


def get_item(ctx: Context, table: Any, key: Any) -> Any:
    """The value of a key that `as_key` gave, or ABSENT."""
    if (entry := ctx.heap.outside.get(id(table))) is None:
        found = present(ctx, dict.get(table, key, ABSENT))
    elif (found := _journalled_item(ctx, entry, key)) is entry:
        found = original_item(ctx, entry, key)
    return late_reads.note(ctx, table, key, found) if ctx.open_backwards else found


def has_item(ctx: Context, table: Any, key: Any) -> bool:
    entry = ctx.heap.outside.get(id(table))
    if entry and not ctx.open_backwards and _journalled_item(ctx, entry, key) is entry:
        return _original_has(ctx, entry, key)
    return get_item(ctx, table, key) is not ABSENT


def set_item(ctx: Context, table: Any, key: Any, value: Any) -> None:
    late_reads.before_write(ctx, table, key, value)
    if entry := ctx.heap.outside.get(id(table)):
        if not _is_new(ctx, key):
            _key_code(ctx, key)
        ctx.heap.identify(table)
        table = ctx.heap.journal(entry, "written")
    layout.container_base(type(table)).__setitem__(ctx.heap.touch(table), key, value)


def delete_item(ctx: Context, table: Any, key: Any) -> None:
    late_reads.before_write(ctx, table, key, ABSENT)
    if entry := ctx.heap.outside.get(id(table)):
        ctx.heap.identify(table)
        ctx.heap.journal(entry, "written").pop(key, None)
        ctx.heap.journal(entry, "removed")[key] = True
    else:
        layout.container_base(type(table)).__delitem__(ctx.heap.touch(table), key)


def _original_members(ctx: Context, entry: Outside) -> list[Any]:
    """The keys of a dict, or the items of any other container."""
    guards, origin = ctx.guards, entry.origin
    base = layout.container_base(type(entry.value))
    members = tuple(base.__iter__(entry.value))
    is_exact = type(entry.value) is base
    if not members:
        size = origin.code if is_exact else f"{guards.constant(base.__len__)}({origin.code})"
        guards.require(f"not {size}", f"{origin.path} is empty")
        return []
    code = origin.code if is_exact else f"{guards.constant(base.__iter__)}({origin.code})"
    path = f"keys of {origin.path}" if issubclass(base, dict) else origin.path
    whole = guards.read(f"tuple({code})", path)
    if issubclass(base, dict | set) and all(type(member) is str for member in members):
        guards.require(f"{whole.code} == {members!r}", f"{path} are the same")
        return list(members)
    lifted = lift(ctx, whole, members)
    return [as_key(ctx, key) for key in lifted] if issubclass(base, dict | set) else list(lifted)


def keys_of(ctx: Context, table: Any) -> list[Any]:
    if entry := ctx.heap.outside.get(id(table)):
        kept = [key for key in _original_members(ctx, entry) if key not in (entry.removed or ())]
        values = dict.fromkeys(kept) | (entry.written or {})
    else:
        values = layout.items_of(table)
    if sum(_may_be_absent(value) for value in values.values()) > 4:
        raise Unsupported("paths-disagree", "too many keys of a dict depend on a tensor")
    return [key for key, value in values.items() if present(ctx, value) is not ABSENT]


def has_entries(ctx: Context, table: Any) -> bool:
    entry = ctx.heap.outside.get(id(table))
    if entry is None or entry.journal() or not dict.__len__(table):
        return bool(keys_of(ctx, table))
    ctx.guards.require(f"dict.__len__({entry.origin.code})", f"{entry.origin.path} is not empty")
    return True


def entries_of(ctx: Context, table: Any) -> dict[Any, Any]:
    return {key: get_item(ctx, table, key) for key in keys_of(ctx, table)}


# Lists, sets and deques


def unread_part(ctx: Context, items: Any) -> Outside | None:
    """The entry of an outside list whose own items, apart from those appended, are still unread."""
    entry = ctx.heap.outside.get(id(items))
    if entry is None or not issubclass(type(items), list):
        return None
    is_unread = entry.mirror is None or (entry.mirror and type(entry.mirror[0]) is Unread)
    return entry if is_unread else None


def appendable(ctx: Context, items: Any) -> Any:
    """The list to append to. That needs no look at what an outside list already holds."""
    late_reads.before_write(ctx, items, late_reads.MEMBERS)
    if (entry := ctx.heap.outside.get(id(items))) is None:
        return ctx.heap.touch(items)
    ctx.heap.identify(items)
    return ctx.heap.journal(entry, "mirror", lambda: [Unread(entry.origin, items)])


def original_members(ctx: Context, entry: Outside) -> list[Any]:
    if entry.original is None:
        entry.original = _original_members(ctx, entry)
    return entry.original


def contents(ctx: Context, items: Any, changing: bool = False, growing: bool = False) -> Any:
    """A container of the trace's own that holds the items, for C methods to work on."""
    if changing:
        late_reads.before_write(ctx, items, late_reads.MEMBERS)
    entry = ctx.heap.outside.get(id(items))
    if entry and not issubclass(type(items), tuple):
        original, base = original_members(ctx, entry), layout.container_base(type(items))
        extra = (items.maxlen,) if base is collections.deque else ()
        if extra:
            lift(ctx, ctx.guards.attribute(entry.origin, "maxlen"), extra[0])
        if entry.mirror is None and not changing:
            return base(original, *extra)
        if changing:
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
    if not ctx.has_spreads or not issubclass(type(items), list):
        return False
    if entry := ctx.heap.outside.get(id(items)):
        items = entry.mirror or []
    return any(type(item) is Spread for item in list.__iter__(items))


# Fields and attributes


def get_field(ctx: Context, owner: Any, field: Any) -> Any:
    """What a C descriptor reads, or ABSENT."""
    entry = ctx.heap.entry(owner)
    if entry is None or kinds.parts_of(owner) is not None:
        value = layout.get_field(owner, field)
        if type(owner) is types.FunctionType and field.__name__ in ("__globals__", "__builtins__"):
            ctx.heap.adopt(value, path=GLOBALS)
        value = present(ctx, value)
    elif entry.fields and field in entry.fields:
        value = present(ctx, entry.fields[field])
    else:
        value = original_field(ctx, entry, field)
    if (
        ctx.open_backwards
        and field in layout.fields_of(type(owner))
        and layout.holds_anything(field)
    ):
        is_named = entry and type(owner) is types.CellType
        late_reads.note(
            ctx, owner, field, value, f"`{entry.origin.path}`" if entry and is_named else ""
        )
    return value


def original_field(ctx: Context, entry: Outside, field: Any) -> Any:
    guards, origin, owner = ctx.guards, entry.origin, entry.value
    value = layout.get_field(owner, field)
    name = getattr(field, "fget", field).__name__
    is_cell = type(owner) is types.CellType
    if value is not ABSENT and (is_cell or type(owner) is types.FunctionType):
        code = f"{origin.code}.{name}"
    else:
        code = f"{guards.constant(layout.get_field)}({origin.code}, {guards.constant(field)})"
    return lift(ctx, guards.read(code, origin.path if is_cell else f"{origin.path}.{name}"), value)


def set_field(ctx: Context, owner: Any, field: Any, value: Any) -> None:
    late_reads.before_write(ctx, owner, field, value)
    if entry := ctx.heap.entry(owner):
        ctx.heap.identify(owner)
        ctx.heap.journal(entry, "fields")[field] = value
    else:
        layout.set_field(ctx.heap.touch(owner), field, value)


def instance_dict(ctx: Context, owner: Any) -> dict[str, Any] | None:
    cls, guards = type(owner), ctx.guards
    is_local = issubclass(cls, threading.local)
    if not is_local and not cls.__dictoffset__:
        return None
    entry = ctx.heap.entry(owner)
    get = threading.local.__getattribute__ if is_local else object.__getattribute__
    descriptor = layout.dict_descriptor(cls)
    table = get(owner, "__dict__") if descriptor is None or is_local else descriptor.__get__(owner)
    if entry is None or kinds.parts_of(owner) is not None:
        return table
    code, path = entry.origin.code, f"{entry.origin.path}.__dict__"
    if issubclass(cls, types.ModuleType):
        origin = Origin(guards.constant(table), path)
    elif (
        descriptor is None
        or is_local
        or (
            lookup(ctx, cls, "__dict__") is descriptor
            and type(lookup(ctx, cls, "__getattribute__")) is types.WrapperDescriptorType
        )
    ):
        origin = guards.read(f"{code}.__dict__", path)
    else:
        origin = guards.read(f"{guards.constant(descriptor.__get__)}({code})", path)
    ctx.heap.adopt(table, origin)
    return table


def lookup(ctx: Context, cls: type, name: str, after: type | None = None) -> Any:
    """An attribute of a class as its MRO gives it, before any descriptor acts; or ABSENT."""
    key = id(cls), name
    if after is None and key in ctx.lookups and not ctx.open_backwards:
        return ctx.lookups[key]
    bases, is_settled = kinds.mro(cls), after is None
    found = ABSENT
    for base in bases[bases.index(after) + 1 :] if after else bases:
        entry = ctx.heap.outside.get(id(base))
        if entry and entry.fields is not None:
            is_settled = False
        if entry and entry.fields and name in entry.fields:
            found = present(ctx, entry.fields[name])
        else:
            found = original_class_attribute(ctx, base, name)
        if ctx.open_backwards and not (kinds.is_immutable_class(base) or name.startswith("__")):
            late_reads.note(ctx, base, name, found)
        if found is not ABSENT:
            break
    if is_settled:
        ctx.lookups[key] = found
    return found


def original_class_attribute(ctx: Context, cls: type, name: str) -> Any:
    guards, members = ctx.guards, kinds.class_dict(cls)
    value = members.get(name, ABSENT)
    if kinds.is_immutable_class(cls) or kinds.is_own_class(cls):
        return trust(ctx, value)
    table = guards.constant(kinds.behind(members))  # A dict answers twice as fast as its proxy.
    path = f"{brief(cls)}.{name}"
    if value is ABSENT:
        guards.require(f"{name!r} not in {table}", f"{path} does not exist")
        return value
    origin = guards.read(f"{table}[{name!r}]", path)
    if type(value) in (types.FunctionType, staticmethod, classmethod):
        return pin(ctx, origin, value)
    return lift(ctx, origin, value)


def set_class_attribute(ctx: Context, cls: type, name: str, value: Any) -> None:
    late_reads.before_write(ctx, cls, name, value)
    ctx.lookups.clear()
    ctx.heap.journal(ctx.heap.adopt(cls), "fields")[name] = value
