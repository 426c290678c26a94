"""Attribute access, as `object`, `type`, modules and `super` do it."""

import collections
import threading
import types
import weakref
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.interpreter.eager import LiveGenerator, super_arguments
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.interpreter.machine import Raised
from oarlock.capture.polyfills import iterators, opcodes, protocols
from oarlock.capture.polyfills.builtins import Range
from oarlock.capture.polyfills.containers import TableProxy, TableView, real_view
from oarlock.capture.polyfills.generators import Generator
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules import metadata
from oarlock.capture.rules.folding import fold
from oarlock.capture.rules.table import FOLLOW, add_rule, method, rule
from oarlock.capture.state import dicts, kinds, layout, numbers, objects
from oarlock.capture.state.context import Context, Tail, tail
from oarlock.capture.state.kinds import is_data, type_of
from oarlock.capture.state.lifting import read, trust
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import GLOBALS, SymbolicTensor, TensorName, Varying
from oarlock.host import tensors

_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_TupleField = type(vars(collections.namedtuple("Single", "item"))["item"])
_CELL_CONTENTS = method(types.CellType, "cell_contents")
_FIXED_FOR_CLASSES = {"__mro__", "__name__", "__qualname__", "__flags__", "__bases__", "__dict__"}
_STOOD_FOR: dict[type, type] = {
    **dict.fromkeys((Generator, LiveGenerator), types.GeneratorType),
    TableProxy: types.MappingProxyType,
    **{Range: range, protocols.Super: super, iterators.Zip: zip, iterators.Map: map},
    **{iterators.Enumerate: enumerate, iterators.Filter: filter, iterators.Reversed: reversed},
}
_PLAIN_LOOKUP = {object, tuple, BaseException, threading.local, types.SimpleNamespace}
_PLAIN_LOOKUP.update(kinds.CONTAINERS)
_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("__cause__", "__context__"), BaseException | None),
    **dict.fromkeys(("__name__", "__qualname__"), str),
    **dict.fromkeys(("args", "__type_params__"), tuple),
    **dict.fromkeys(("__doc__", "__module__", "default_factory", "value", "name"), object),
    "__traceback__": types.TracebackType | None,
    "__suppress_context__": bool,
    "__defaults__": tuple | None,
    "__kwdefaults__": dict | None,
    "__annotations__": dict,
}


def _part(ctx: Context, whole: Any, part: Any) -> Any:
    """A part of a descriptor, which is as fixed as the descriptor is."""
    entry = ctx.heap.entry(whole)
    return trust(ctx, part) if entry and entry.is_constant else part


def bind(ctx: Context, attribute: Any, owner: Any, cls: type) -> Any:
    """What a class attribute gives for an instance, or for the class if `owner` is ABSENT."""
    attribute = ctx.resolve(attribute)
    kind = type(attribute)
    if kind is staticmethod:
        return _part(ctx, attribute, attribute.__func__)
    if kind is classmethod:
        if not callable(attribute.__func__):
            raise will_raise("a class method cannot be called")
        return types.MethodType(_part(ctx, attribute, attribute.__func__), cls)
    if kind is types.ClassMethodDescriptorType:
        return types.MethodType(attribute, cls)
    if kind in _METHODS or kind is tensors.InstanceMethod:
        function = attribute if kind in _METHODS else attribute.__func__
        return function if owner is ABSENT or owner is None else types.MethodType(function, owner)
    if kind in _FIELDS or kind is property or kind is _TupleField:
        return attribute if owner is ABSENT else _read_descriptor(ctx, attribute, owner)
    get = lookup(ctx, type_of(attribute), "__get__")
    if get is ABSENT:
        return attribute
    return tail(get, attribute, None if owner is ABSENT else owner, cls)


def _read_descriptor(ctx: Context, field: Any, owner: Any) -> Any:
    if type(field) is _TupleField:
        return tuple.__getitem__(owner, field.__reduce__()[1][0])
    if issubclass(type(field), property):
        if field.fget is None:
            raise will_raise("a property has no getter")
        if type(field.fget) not in (tensors.InstanceMethod, types.BuiltinFunctionType):
            return tail(trust(ctx, field.fget), owner)
        if is_data(owner):
            return fold(ctx, field.__get__, (owner,), {})
        if id(owner) not in ctx.heap.outside:
            return tail(field.fget, owner)
        return objects.get_field(ctx, owner, field)
    name = field.__name__
    if name == "__class__":
        return public_type(owner)
    if type(owner) is SymbolicTensor:
        return metadata.read(ctx, owner, name)
    if issubclass(type(owner), type) and name in _FIXED_FOR_CLASSES:
        return trust(ctx, field.__get__(owner))
    if is_data(owner):
        return fold(ctx, getattr, (owner, name), {})
    if name == "__dict__":
        return objects.instance_dict(ctx, owner)
    if not kinds.is_a(owner, field.__objclass__):
        raise will_raise(f"`{name}` belongs to another class")
    return objects.get_field(ctx, owner, field)


def public_type(value: Any) -> type:
    """The type that the program should see, also of an object that stands in for a builtin one."""
    cls = type_of(value)
    if cls is TableView:
        return type(real_view(layout.container_base(type(value.table))(), value.kind))
    return _STOOD_FOR.get(cls, cls)


def _is_data_descriptor(ctx: Context, attribute: Any) -> bool:
    kind = type_of(attribute)
    if kind in _METHODS or attribute is ABSENT:
        return False
    if kind in _FIELDS or kind is property:
        return True
    sets = any(lookup(ctx, kind, name) is not ABSENT for name in ("__set__", "__delete__"))
    return sets and lookup(ctx, kind, "__get__") is not ABSENT


def _own_dict(ctx: Context, owner: Any) -> dict[str, Any] | None:
    if type(owner) is SymbolicTensor:
        return metadata.own_dict(ctx, owner)
    return None if type(owner) in (Varying, TensorName) else objects.instance_dict(ctx, owner)


def _find_on_instance(ctx: Context, owner: Any, name: str) -> Any:
    cls = type_of(owner)
    attribute = lookup(ctx, cls, name)
    # Guarding against it for every method of every tensor would cost more than all other guards.
    may_be_shadowed = type(owner) is not SymbolicTensor or type(attribute) not in _METHODS
    if may_be_shadowed and not _is_data_descriptor(ctx, attribute):
        if name == "__dict__" and issubclass(cls, threading.local):
            return objects.instance_dict(ctx, owner)
        table = _own_dict(ctx, owner)
        if table is not None and (own := dicts.get_item(ctx, table, name)) is not ABSENT:
            return own
    return attribute if attribute is ABSENT else bind(ctx, attribute, owner, cls)


def _find_on_class(ctx: Context, cls: type, name: str) -> Any:
    on_meta = lookup(ctx, type(cls), name)
    if not _is_data_descriptor(ctx, on_meta) and (own := lookup(ctx, cls, name)) is not ABSENT:
        return bind(ctx, own, ABSENT, cls)
    return on_meta if on_meta is ABSENT else bind(ctx, on_meta, cls, type(cls))


def _find_on_super(ctx: Context, proxy: Any, name: str) -> Any:
    owner, cls = proxy.__self__, proxy.__self_class__
    found = ABSENT if name == "__class__" else lookup(ctx, cls, name, after=proxy.__thisclass__)
    if found is ABSENT:
        return _find_on_instance(ctx, proxy, name)
    return bind(ctx, found, ABSENT if owner is cls else owner, cls)


def _is_import_of_polyfill(frame: Frame, module: types.ModuleType) -> bool:
    name = module.__name__.rpartition(".")[2] if frame.routine.is_polyfill else "sys"
    return name != "sys" and frame.scope.globals.get(name) is module


def _find(ctx: Context, slot: Any, owner: Any, name: str) -> Any:
    """What the C function `slot`, some class's `__getattribute__`, finds; or ABSENT."""
    base = slot.__objclass__
    if type(owner) is types.ModuleType and _is_import_of_polyfill(ctx.frames[-1], owner):
        return trust(ctx, getattr(owner, name, ABSENT))
    if type(owner) is protocols.Super:
        return _find_on_super(ctx, owner, name)
    if issubclass(base, type):
        return _find_on_class(ctx, owner, name)
    if base in (super, *weakref.ProxyTypes):
        raise Unsupported("outside-state", f"`{name}` is read through a {base.__name__}")
    found = _find_on_instance(ctx, owner, name)
    if found is not ABSENT or base in _PLAIN_LOOKUP:
        return found
    if base is types.ModuleType:
        hook = dicts.get_item(ctx, objects.instance_dict(ctx, owner), "__getattr__")
        return hook if hook is ABSENT else tail(hook, name)
    if base is types.MethodType:
        return tail(getattr, owner.__func__, name)
    if base is types.GenericAlias:
        return fold(ctx, getattr, (owner, name), {})
    if is_data(owner) or base.__module__ in ("builtins", "functools", "collections"):
        return ABSENT
    raise Unsupported("outside-state", f"C code decides what `{name}` of a {base.__name__} is")


def missing(owner: Any, name: str) -> Raised:
    if issubclass(type(owner), type):
        holder = f"type object {owner.__name__!r}"
    elif type(owner) is types.ModuleType:
        holder = f"module {owner.__name__!r}"
    else:
        holder = f"{public_type(owner).__name__!r} object"
    return Raised(AttributeError(f"{holder} has no attribute {name!r}", name=name, obj=owner))


def _name(ctx: Context, name: Any) -> str:
    name = numbers.specialize(ctx, name)
    if type(name) is not str:
        raise will_raise("the name of an attribute is not a string")
    return name


def _attribute(ctx: Context, owner: Any, name: str) -> Any:
    cls = type_of(owner)
    getter = lookup(ctx, cls, "__getattribute__")
    if type(getter) is types.WrapperDescriptorType:
        found = _find(ctx, getter, owner, name)
    else:
        found = tail(protocols.call_special, owner, "__getattribute__", name)
    if found is not ABSENT and type(found) is not Tail:
        return found
    fallback = lookup(ctx, cls, "__getattr__")
    if found is ABSENT and cls in _STOOD_FOR and name in {*dir(_STOOD_FOR[cls])}:
        raise Unsupported("unknown-function", f"`{name}` of a {_STOOD_FOR[cls].__name__} is read")
    if fallback is ABSENT:
        return found
    if type(found) is not Tail:
        return special(ctx, owner, "__getattr__", name)
    return tail(protocols.attribute_or_fallback, found.function, found.args, fallback, owner, name)


@rule(getattr)
def _getattr(ctx: Context, owner: Any, name: Any, /, *default: Any) -> Any:
    name = _name(ctx, name)
    found = _attribute(ctx, owner, name)
    if found is ABSENT and not default:
        raise missing(owner, name)
    if default and type(found) is Tail:
        return tail(protocols.attribute_or_default, owner, name, *default)
    return default[0] if found is ABSENT else found


@rule(hasattr)
def _hasattr(ctx: Context, owner: Any, name: Any, /) -> Any:
    found = _attribute(ctx, owner, _name(ctx, name))
    return (
        tail(protocols.has_attribute, owner, name) if type(found) is Tail else found is not ABSENT
    )


def special(ctx: Context, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Tail:
    """The call of a special method, which is looked up on the type alone."""
    found = lookup(ctx, type_of(owner), name)
    if found is ABSENT or found is None:
        raise will_raise(f"a {type_of(owner).__name__} has no `{name}`")
    if type(found) in _METHODS:
        return Tail(found, (owner, *args), kwargs)
    return Tail(protocols.call_special, (owner, name, *args), kwargs)


@rule(protocols.call_special)
def _call_special(ctx: Context, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    call = special(ctx, owner, name, *args, **kwargs)
    return FOLLOW if call.function is protocols.call_special else call


def call_slot(ctx: Context, slot: Any, args: tuple[Any, ...]) -> Any:
    """A C implementation of `__getattribute__`, `__setattr__`, `__delattr__` or `__get__`."""
    match slot.__name__, args:
        case "__getattribute__", (owner, name):
            if (found := _find(ctx, slot, owner, _name(ctx, name))) is ABSENT:
                raise missing(owner, name)
            return found
        case "__setattr__", (owner, name, value):
            return _store(ctx, slot, owner, _name(ctx, name), value)
        case "__delattr__", (owner, name):
            return _store(ctx, slot, owner, _name(ctx, name), ABSENT)
        case "__get__", (attribute, owner, *given) if type(attribute) is slot.__objclass__:
            if type(attribute) in (*_METHODS, *_FIELDS, property, staticmethod, classmethod):
                cls = given[0] if given and given[0] is not None else type_of(owner)
                return bind(ctx, attribute, ABSENT if owner is None else owner, cls)
        case "__get__", (attribute, owner, *_) if slot.__objclass__ is property:
            return attribute if owner is None else _read_descriptor(ctx, attribute, owner)
        case "__set__", (attribute, owner, value) if slot.__objclass__ in (*_FIELDS, property):
            return _write_descriptor(ctx, attribute, owner, value)
    return FOLLOW


def _write_descriptor(ctx: Context, field: Any, owner: Any, value: Any) -> Any:
    if issubclass(type(field), property):
        setter = field.fdel if value is ABSENT else field.fset
        if setter is None:
            raise will_raise("a property cannot be changed")
        if type(owner) not in tensors.SETTINGS_TYPES or value is ABSENT:
            arguments = (owner,) if value is ABSENT else (owner, value)
            return tail(protocols.discarding, trust(ctx, setter), *arguments)
    elif type(owner) is SymbolicTensor:
        return metadata.write(ctx, owner, field.__name__, value)
    elif field not in layout.fields_of(type(owner)) or not _accepts(ctx, field, owner, value):
        raise Unsupported("outside-state", f"C code has to set `{field.__name__}`")
    objects.set_field(ctx, owner, field, value)
    if field is method(BaseException, "__cause__"):
        objects.set_field(ctx, owner, method(BaseException, "__suppress_context__"), True)
    return None


def _accepts(ctx: Context, field: Any, owner: Any, value: Any) -> bool:
    """Whether the field would surely take the value just as it is."""
    if value is ABSENT and objects.get_field(ctx, owner, field) is ABSENT:
        return False
    if layout.holds_anything(field):
        return True
    wanted = _FIELD_TYPES.get(field.__name__)
    return value is not ABSENT and wanted is not None and kinds.is_a(value, wanted)


def _store(ctx: Context, slot: Any, owner: Any, name: str, value: Any) -> Any:
    """Sets an attribute, or deletes it if `value` is ABSENT."""
    cls, base = type_of(owner), slot.__objclass__
    is_class = issubclass(cls, type)
    if base not in (*_PLAIN_LOOKUP, type, types.ModuleType) or is_class != (base is type):
        raise Unsupported("outside-state", f"C code has to set `{name}` of a {cls.__name__}")
    attribute = lookup(ctx, cls, name)
    if type(attribute) in (*_FIELDS, property):
        return _write_descriptor(ctx, attribute, owner, value)
    if attribute is not ABSENT and any(
        lookup(ctx, type_of(attribute), hook) is not ABSENT for hook in ("__set__", "__delete__")
    ):
        call = ("__delete__", owner) if value is ABSENT else ("__set__", owner, value)
        target = special(ctx, attribute, *call)
        return tail(protocols.discarding, target.function, *target.args)
    if is_class:
        if value is ABSENT or kinds.is_immutable_class(owner) or name.startswith("__"):
            raise Unsupported("outside-state", f"`{name}` of a class is changed")
        objects.set_class_attribute(ctx, owner, name, value)
        return None
    table = _own_dict(ctx, owner)
    if table is None:
        raise Unsupported("outside-state", f"`{name}` is set on a {cls.__name__}")
    if value is not ABSENT:
        dicts.set_item(ctx, table, name, value)
    elif dicts.has_item(ctx, table, name):
        dicts.delete_item(ctx, table, name)
    else:
        raise missing(owner, name)
    return None


@rule(setattr)
def _setattr(ctx: Context, owner: Any, name: Any, value: Any, /) -> Any:
    return special(ctx, owner, "__setattr__", _name(ctx, name), value)


@rule(delattr)
def _delattr(ctx: Context, owner: Any, name: Any, /) -> Any:
    return special(ctx, owner, "__delattr__", _name(ctx, name))


@rule(super)
def _super(ctx: Context, /, *args: Any) -> Any:
    args = args or super_arguments(ctx.frames[-1], lambda c: read_cell(ctx, read(ctx, c))) or ()
    if len(args) != 2 or not issubclass(type(args[0]), type):
        raise will_raise("`super` has no class or no instance")
    start, owner = args[0], ctx.resolve(read(ctx, args[1]))
    is_on_class = issubclass(type(owner), type) and start in kinds.mro(owner)
    cls = owner if is_on_class else type_of(owner)
    if start not in kinds.mro(cls):
        raise will_raise("the instance given to `super` is of another class")
    proxy = ctx.heap.own(protocols.Super())
    proxy.__thisclass__, proxy.__self__, proxy.__self_class__ = start, owner, cls
    return proxy


@rule(opcodes.read_cell)
def read_cell(ctx: Context, cell: types.CellType) -> Any:
    entry = ctx.heap.outside.get(id(cell))
    if entry and entry.is_constant and not entry.fields and ctx.frames[-1].routine.is_library:
        # What a library's decorator closes over: the function that it wraps, and its options.
        value = layout.get_field(cell, _CELL_CONTENTS)
        if type(value) in (types.FunctionType, str):
            return trust(ctx, value)
    return objects.get_field(ctx, cell, _CELL_CONTENTS)


def _write_cell(ctx: Context, cell: types.CellType, value: Any) -> None:
    objects.set_field(ctx, cell, _CELL_CONTENTS, value)


add_rule(opcodes.write_cell, _write_cell)
add_rule(opcodes.class_attribute, lookup)
add_rule(opcodes.bind, lambda ctx, attribute, owner, cls: bind(ctx, attribute, owner, cls))


@rule(opcodes.load_global)
def _load_global(ctx: Context, namespace: Any, builtins: Any, name: str) -> Any:
    if ctx.frames[-1].routine.is_polyfill:
        return trust(ctx, opcodes.load_global(namespace, builtins, name))
    for table in (namespace, builtins):
        ctx.heap.adopt(table, path=GLOBALS)
        if (found := dicts.get_item(ctx, table, name)) is not ABSENT:
            return found
    raise Raised(NameError(f"name {name!r} is not defined", name=name))
