"""Attribute access, as `object`, `type`, modules and `super` do it."""

import threading
import types
import weakref
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.interpreter.machine import Raised
from oarlock.capture.polyfills import protocols
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules import descriptors, metadata
from oarlock.capture.rules.descriptors import FIELDS, METHODS, bind, is_data_descriptor
from oarlock.capture.rules.folding import fold
from oarlock.capture.rules.stand_ins import STOOD_FOR, public_type
from oarlock.capture.rules.table import FOLLOW, rule
from oarlock.capture.state import dicts, kinds, numbers, objects
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.kinds import is_data, type_of
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor, TensorName

_PLAIN_LOOKUP = {object, tuple, BaseException, threading.local, types.SimpleNamespace}
_PLAIN_LOOKUP.update(kinds.CONTAINERS)


def _attribute_dict(ctx: Context, owner: Any) -> dict[str, Any] | None:
    if type(owner) is SymbolicTensor:
        return metadata.attribute_dict(ctx, owner)
    return (
        None if type(owner) in (SymbolicScalar, TensorName) else objects.instance_dict(ctx, owner)
    )


def _find_on_instance(ctx: Context, owner: Any, name: str) -> Any:
    cls = type_of(owner)
    attribute = lookup(ctx, cls, name)
    if not is_data_descriptor(ctx, attribute):
        if name == "__dict__" and issubclass(cls, threading.local):
            return objects.instance_dict(ctx, owner)
        table = _attribute_dict(ctx, owner)
        if table is not None and (value := dicts.get_item(ctx, table, name)) is not ABSENT:
            return value
    return attribute if attribute is ABSENT else bind(ctx, attribute, owner, cls)


def _find_on_class(ctx: Context, cls: type, name: str) -> Any:
    on_meta = lookup(ctx, type(cls), name)
    if not is_data_descriptor(ctx, on_meta) and (attribute := lookup(ctx, cls, name)) is not ABSENT:
        return bind(ctx, attribute, ABSENT, cls)
    return on_meta if on_meta is ABSENT else bind(ctx, on_meta, cls, type(cls))


def _find_on_super(ctx: Context, proxy: Any, name: str) -> Any:
    owner, cls = proxy.__self__, proxy.__self_class__
    attribute = ABSENT if name == "__class__" else lookup(ctx, cls, name, after=proxy.__thisclass__)
    if attribute is ABSENT:
        return _find_on_instance(ctx, proxy, name)
    return bind(ctx, attribute, ABSENT if owner is cls else owner, cls)


def _is_import_of_polyfill(frame: Frame, module: types.ModuleType) -> bool:
    """Whether a polyfill reads a module that it imports, and in which nothing changes."""
    if not frame.routine.is_polyfill:
        return False
    name = module.__name__.rpartition(".")[2]
    return name != "sys" and frame.scope.globals.get(name) is module


def _find(ctx: Context, slot: Any, owner: Any, name: str) -> Any:
    """What the C function `slot`, some class's `__getattribute__`, finds; or ABSENT."""
    base = slot.__objclass__
    if type(owner) is types.ModuleType and _is_import_of_polyfill(ctx.frames[-1], owner):
        return ctx.inputs.trust(getattr(owner, name, ABSENT))
    if type(owner) is protocols.Super:
        return _find_on_super(ctx, owner, name)
    if issubclass(base, type):
        return _find_on_class(ctx, owner, name)
    if base in (super, *weakref.ProxyTypes):
        raise Unsupported("outside-state", f"`{name}` is read through a {base.__name__}")
    attribute = _find_on_instance(ctx, owner, name)
    if attribute is not ABSENT or base in _PLAIN_LOOKUP:
        return attribute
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
        value = _find(ctx, getter, owner, name)
    else:
        value = tail(protocols.call_special, owner, "__getattribute__", name)
    if value is not ABSENT and type(value) is not TailCall:
        return value
    fallback = lookup(ctx, cls, "__getattr__")
    if value is ABSENT and cls in STOOD_FOR and name in {*dir(STOOD_FOR[cls])}:
        raise Unsupported("unknown-function", f"`{name}` of a {STOOD_FOR[cls].__name__} is read")
    if fallback is ABSENT:
        return value
    if type(value) is not TailCall:
        return special(ctx, owner, "__getattr__", name)
    return tail(protocols.attribute_or_fallback, value.function, value.args, fallback, owner, name)


@rule(getattr)
def _getattr(ctx: Context, owner: Any, name: Any, /, *default: Any) -> Any:
    name = _name(ctx, name)
    value = _attribute(ctx, owner, name)
    if value is ABSENT and not default:
        raise missing(owner, name)
    if default and type(value) is TailCall:
        return tail(protocols.attribute_or_default, owner, name, *default)
    return default[0] if value is ABSENT else value


@rule(hasattr)
def _hasattr(ctx: Context, owner: Any, name: Any, /) -> Any:
    value = _attribute(ctx, owner, _name(ctx, name))
    if type(value) is TailCall:
        return tail(protocols.has_attribute, owner, name)
    return value is not ABSENT


def special(ctx: Context, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> TailCall:
    """The call of a special method, which is looked up on the type alone."""
    attribute = lookup(ctx, type_of(owner), name)
    if attribute is ABSENT or attribute is None:
        raise will_raise(f"a {type_of(owner).__name__} has no `{name}`")
    if type(attribute) in METHODS:
        return TailCall(attribute, (owner, *args), kwargs)
    return TailCall(protocols.call_special, (owner, name, *args), kwargs)


@rule(protocols.call_special)
def _call_special(ctx: Context, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    call = special(ctx, owner, name, *args, **kwargs)
    return FOLLOW if call.function is protocols.call_special else call


def call_slot(ctx: Context, slot: Any, args: tuple[Any, ...]) -> Any:
    """A C implementation of `__getattribute__`, `__setattr__`, `__get__` or their kin."""
    match slot.__name__, args:
        case "__getattribute__", (owner, name):
            if (result := _find(ctx, slot, owner, _name(ctx, name))) is ABSENT:
                raise missing(owner, name)
            return result
        case "__setattr__", (owner, name, value):
            return _store(ctx, slot, owner, _name(ctx, name), value)
        case "__delattr__", (owner, name):
            return _store(ctx, slot, owner, _name(ctx, name), ABSENT)
    return descriptors.call_slot(ctx, slot, args)


def _store(ctx: Context, slot: Any, owner: Any, name: str, value: Any) -> Any:
    """Sets an attribute, or deletes it if `value` is ABSENT."""
    cls, base = type_of(owner), slot.__objclass__
    is_class = issubclass(cls, type)
    if base not in (*_PLAIN_LOOKUP, type, types.ModuleType) or is_class != (base is type):
        raise Unsupported("outside-state", f"C code has to set `{name}` of a {cls.__name__}")
    attribute = lookup(ctx, cls, name)
    if type(attribute) in (*FIELDS, property):
        return descriptors.write(ctx, attribute, owner, value)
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
    table = _attribute_dict(ctx, owner)
    if table is None or kinds.is_bare_tuple(owner):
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
