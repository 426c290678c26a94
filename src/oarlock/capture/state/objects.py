"""Reads and writes the fields of objects and the attributes of classes, own or outside."""

import threading
import types
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import Origin, brief
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, layout, lifetimes
from oarlock.capture.state.context import Context
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.values import GLOBALS


def get_field(ctx: Context, owner: Any, field: Any) -> Any:
    """What a C descriptor reads, or ABSENT."""
    entry = ctx.heap.entry(owner)
    if entry is None or kinds.parts_of(owner) is not None:
        value = layout.get_field(owner, field)
        if type(owner) is types.FunctionType and field.__name__ in ("__globals__", "__builtins__"):
            ctx.heap.adopt(value, path=GLOBALS)
        value = ctx.present(value)
    elif entry.fields and field in entry.fields:
        value = ctx.present(entry.fields[field])
    else:
        value = original_field(ctx, entry, field)
    if ctx.autograd.open_backwards and _is_variable(owner, field):
        words = f"`{entry.origin.path}`" if entry and type(owner) is types.CellType else ""
        ctx.autograd.note_read(owner, field, value, words)
    return value


def _is_variable(owner: Any, field: Any) -> bool:
    return field in layout.fields_of(type(owner)) and layout.holds_anything(field)


def original_field(ctx: Context, entry: OutsideObject, field: Any) -> Any:
    guards, origin, owner = ctx.guards, entry.origin, entry.value
    value = layout.get_field(owner, field)
    name = getattr(field, "fget", field).__name__
    is_cell = type(owner) is types.CellType
    code: expr.GuardExpr
    if value is not ABSENT and (is_cell or type(owner) is types.FunctionType):
        code = expr.Attribute(origin.code, name)
    else:
        code = guards.call(layout.get_field, origin.code, guards.constant(field))
    path = origin.path if is_cell else f"{origin.path}.{name}"
    return ctx.inputs.lift(guards.read(code, path), value)


def set_field(ctx: Context, owner: Any, field: Any, value: Any) -> None:
    entry = ctx.heap.entry(owner)
    if entry and _is_variable(owner, field) and field not in (entry.fields or ()):
        lifetimes.before_overwrite(layout.get_field(owner, field))
    ctx.autograd.before_write(owner, field, value)
    if entry:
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
    if id(table) not in ctx.heap.outside:
        _refuse_odd_keys(table)
    if ctx.request.sizes_are_free:  # A saved model has no attributes whose order could show.
        ctx.heap.namespaces[id(table)] = table
    if entry is None or kinds.parts_of(owner) is not None:
        return table
    path = f"{entry.origin.path}.__dict__"
    if issubclass(cls, types.ModuleType):
        origin = Origin(guards.constant(table), path)
    elif descriptor is None or is_local or _shows_its_dict(ctx, cls, descriptor):
        origin = guards.attribute(entry.origin, "__dict__")
    else:
        origin = guards.read(guards.call(descriptor.__get__, entry.origin.code), path)
    ctx.heap.adopt(table, origin)
    return table


def _refuse_odd_keys(attributes: Any) -> None:
    """Refuses a `__dict__` key whose `__eq__` a lookup may call, which guards must not run."""
    if not all(kinds.is_a(key, str) or kinds.is_constant(key) for key in attributes):
        raise Unsupported("outside-state", "a `__dict__` has a key that is not a name")


def _shows_its_dict(ctx: Context, cls: type, descriptor: Any) -> bool:
    """Whether `.__dict__` gives that of an instance, and runs no code of the class."""
    return (
        lookup(ctx, cls, "__dict__") is descriptor
        and type(lookup(ctx, cls, "__getattribute__")) is types.WrapperDescriptorType
    )


def _may_change(cls: type) -> bool:
    """Whether a program may rename the class or give it other bases. None does that to Paddle's."""
    module = kinds.class_dict(cls).get("__module__")
    is_library = type(module) is str and module.startswith(("paddle.", "oarlock."))
    return not (is_library or kinds.is_immutable_class(cls))


def class_field(ctx: Context, cls: type, field: Any) -> Any:
    """What a descriptor of `type` gives, such as `__name__` or `__bases__`."""
    value, guards = field.__get__(cls), ctx.guards
    if _may_change(cls) and type(value) in (str, tuple):
        owner, path = guards.constant(cls), f"{brief(cls)}.{field.__name__}"
        code: expr.GuardExpr = expr.Attribute(owner, field.__name__)
        if type(cls) is not type:  # A metaclass may hide the descriptor.
            code = guards.call(field.__get__, owner)
        ctx.inputs.require_equal(guards.read(code, path), value)
    return ctx.inputs.trust(value)


def guarded_mro(ctx: Context, cls: type) -> tuple[type, ...]:
    key = id(cls), "<mro>"
    if key not in ctx.inputs.lookups:
        for base in filter(_may_change, kinds.mro(cls)):
            _refuse_odd_keys(kinds.class_dict(base))
        ctx.inputs.lookups[key] = class_field(ctx, cls, vars(type)["__mro__"])
    return ctx.inputs.lookups[key]


def lookup(ctx: Context, cls: type, name: str, after: type | None = None) -> Any:
    """An attribute of a class as its MRO gives it, before any descriptor acts; or ABSENT."""
    key = id(cls), name
    is_in_backward = ctx.autograd.open_backwards
    if after is None and key in ctx.inputs.lookups and not is_in_backward:
        return ctx.inputs.lookups[key]
    bases, is_settled = guarded_mro(ctx, cls), after is None
    attribute = ABSENT
    for base in bases[bases.index(after) + 1 :] if after else bases:
        entry = ctx.heap.outside.get(id(base))
        if entry and entry.fields is not None:
            is_settled = False
        if entry and entry.fields and name in entry.fields:
            attribute = ctx.present(entry.fields[name])
        else:
            attribute = original_class_attribute(ctx, base, name)
        if is_in_backward and not (kinds.is_immutable_class(base) or name.startswith("__")):
            ctx.autograd.note_read(base, name, attribute)
        if attribute is not ABSENT:
            break
    if is_settled:
        ctx.inputs.lookups[key] = attribute
    return attribute


def original_class_attribute(ctx: Context, cls: type, name: str) -> Any:
    guards, members = ctx.guards, kinds.class_dict(cls)
    value = members.get(name, ABSENT)
    if kinds.is_immutable_class(cls) or kinds.is_polyfill_class(cls):
        return ctx.inputs.trust(value)
    table = guards.constant(kinds.behind(members))  # A dict answers twice as fast as its proxy.
    path = f"{brief(cls)}.{name}"
    if value is ABSENT:
        guards.require(expr.HasKey(table, guards.constant(name), False), f"{path} does not exist")
        return value
    origin = guards.read(guards.item(table, name), path)
    if type(value) in (types.FunctionType, staticmethod, classmethod):
        return ctx.inputs.pin(origin, value)
    return ctx.inputs.lift(origin, value)


def set_class_attribute(ctx: Context, cls: type, name: str, value: Any) -> None:
    ctx.autograd.before_write(cls, name, value)
    ctx.inputs.lookups.clear()
    ctx.heap.journal(ctx.heap.adopt(cls), "fields")[name] = value
