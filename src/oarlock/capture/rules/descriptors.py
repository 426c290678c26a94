"""Methods, properties and fields: what a class attribute does when it is read or written."""

import collections
import types
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.polyfills import opcodes, protocols
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules import metadata
from oarlock.capture.rules.folding import fold
from oarlock.capture.rules.stand_ins import public_type
from oarlock.capture.rules.table import FOLLOW, add_rule, method
from oarlock.capture.state import kinds, layout, objects
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.kinds import is_data, type_of
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicTensor
from oarlock.host import tensors

METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_TupleField = type(vars(collections.namedtuple("Single", "item"))["item"])
_FIXED_FOR_CLASSES = {"__mro__", "__name__", "__qualname__", "__flags__", "__bases__", "__dict__"}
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
    return ctx.inputs.trust(part) if entry and entry.is_constant else part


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
    if kind in METHODS or kind is tensors.InstanceMethod:
        function = attribute if kind in METHODS else attribute.__func__
        return function if owner is ABSENT or owner is None else types.MethodType(function, owner)
    if kind in FIELDS or kind is property or kind is _TupleField:
        return attribute if owner is ABSENT else _read(ctx, attribute, owner)
    get = lookup(ctx, type_of(attribute), "__get__")
    if get is ABSENT:
        return attribute
    return tail(get, attribute, None if owner is ABSENT else owner, cls)


def _read(ctx: Context, field: Any, owner: Any) -> Any:
    if type(field) is _TupleField:
        return tuple.__getitem__(owner, field.__reduce__()[1][0])
    if issubclass(type(field), property):
        if field.fget is None:
            raise will_raise("a property has no getter")
        if type(field.fget) not in (tensors.InstanceMethod, types.BuiltinFunctionType):
            return tail(ctx.inputs.trust(field.fget), owner)
        if is_data(owner):
            return fold(ctx, field.__get__, (owner,), {})
        if id(owner) not in ctx.heap.outside:
            return tail(field.fget, owner)
        return objects.get_field(ctx, owner, field)
    name = field.__name__
    if name == "__class__":
        return public_type(owner)
    if type(owner) is SymbolicTensor:
        if name == "shape":
            ctx.inputs.bounds.note_shape(owner.operand.value.shape)
        return metadata.read(ctx, owner, name)
    if issubclass(type(owner), type) and name in _FIXED_FOR_CLASSES:
        return objects.class_field(ctx, owner, field)
    if is_data(owner):
        return fold(ctx, getattr, (owner, name), {})
    if name == "__dict__":
        if kinds.is_bare_tuple(owner):
            raise Unsupported("outside-state", f"a {type(owner).__name__} may be given attributes")
        return objects.instance_dict(ctx, owner)
    if not kinds.is_a(owner, field.__objclass__):
        raise will_raise(f"`{name}` belongs to another class")
    return objects.get_field(ctx, owner, field)


def is_data_descriptor(ctx: Context, attribute: Any) -> bool:
    kind = type_of(attribute)
    if kind in METHODS or attribute is ABSENT:
        return False
    if kind in FIELDS or kind is property:
        return True
    sets = any(lookup(ctx, kind, name) is not ABSENT for name in ("__set__", "__delete__"))
    return sets and lookup(ctx, kind, "__get__") is not ABSENT


def write(ctx: Context, field: Any, owner: Any, value: Any) -> Any:
    if issubclass(type(field), property):
        setter = field.fdel if value is ABSENT else field.fset
        if setter is None:
            raise will_raise("a property cannot be changed")
        if type(owner) not in tensors.SETTINGS_TYPES or value is ABSENT:
            arguments = (owner,) if value is ABSENT else (owner, value)
            return tail(protocols.discarding, ctx.inputs.trust(setter), *arguments)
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


def call_slot(ctx: Context, slot: Any, args: tuple[Any, ...]) -> Any:
    """A C implementation of `__get__` or `__set__`."""
    match slot.__name__, args:
        case "__get__", (attribute, owner, *given) if type(attribute) is slot.__objclass__:
            if type(attribute) in (*METHODS, *FIELDS, property, staticmethod, classmethod):
                cls = given[0] if given and given[0] is not None else type_of(owner)
                return bind(ctx, attribute, ABSENT if owner is None else owner, cls)
        case "__get__", (attribute, owner, *_) if slot.__objclass__ is property:
            return attribute if owner is None else _read(ctx, attribute, owner)
        case "__set__", (attribute, owner, value) if slot.__objclass__ in (*FIELDS, property):
            return write(ctx, attribute, owner, value)
    return FOLLOW


add_rule(opcodes.class_attribute, lookup)
add_rule(opcodes.bind, bind)
