"""Reads and writes the mutable state of an object, without running any of its class's code."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state.kinds import CONTAINERS, class_dict, mro

_READ_ONLY = {"__globals__", "__closure__", "__builtins__", "__dict__", "message", "exceptions"}
_GETSETS: dict[type, tuple[str, ...]] = {
    types.CellType: ("cell_contents",),
    types.FunctionType: (
        "__name__",
        "__qualname__",
        "__defaults__",
        "__kwdefaults__",
        "__annotations__",
        "__type_params__",
    ),
    BaseException: ("args", "__traceback__", "__context__", "__cause__", "__suppress_context__"),
}


class ObjectSnapshot(NamedTuple):
    items: Any  # A list, dict or set for a container; otherwise None.
    fields: dict[Any, Any]  # By descriptor.


def _find_fields(cls: type) -> tuple[Any, ...]:
    fields = []
    for base in mro(cls):
        members, named = class_dict(base), _GETSETS.get(base, ())
        is_c_state = "__slots__" not in members
        for name, member in members.items():
            is_read_only = (is_c_state and name in _READ_ONLY) or name in named
            if type(member) is types.MemberDescriptorType and not is_read_only:
                fields.append(member)
        fields += [members[name] for name in named if name in members]
    return tuple(fields)


fields_of: Callable[[type], tuple[Any, ...]] = functools.lru_cache(maxsize=1024)(_find_fields)
"""The descriptors of the state that is not in `__dict__`, in the order to set them in."""


def holds_anything(field: Any) -> bool:
    """Whether a field takes any object, as a slot or a cell does."""
    return field.__objclass__ is types.CellType or "__slots__" in class_dict(field.__objclass__)


def get_field(owner: Any, field: Any) -> Any:
    try:
        return field.__get__(owner)
    except (AttributeError, ValueError):  # An empty slot, an empty cell.
        return ABSENT


def set_field(owner: Any, field: Any, value: Any) -> None:
    if get_field(owner, field) is value:  # To C code, a None that was set may differ from none.
        return
    if value is ABSENT:
        field.__delete__(owner)
    else:
        field.__set__(owner, value)


def container_base(cls: type) -> Any:
    """The builtin container whose methods keep an instance consistent, if there is one."""
    for base in (collections.OrderedDict, *CONTAINERS):
        if issubclass(cls, base):
            return base
    return None


def items_of(container: Any) -> Any:
    base = container_base(type(container))
    if base is None:
        return None
    if issubclass(base, dict):
        return {key: dict.__getitem__(container, key) for key in base.__iter__(container)}
    return set.copy(container) if type(container) is set else list(base.__iter__(container))


def fill(container: Any, items: Any) -> None:
    base = container_base(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def dict_descriptor(cls: type) -> Any:
    """What gives the `__dict__` of an instance, if it has one."""
    for base in mro(cls):
        descriptor = class_dict(base).get("__dict__")
        if type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return descriptor
    return None


def attribute_dict(value: Any) -> dict[str, Any] | None:
    descriptor = dict_descriptor(type(value))
    return None if descriptor is None else descriptor.__get__(value)


def snapshot(value: Any) -> ObjectSnapshot:
    fields = {field: get_field(value, field) for field in fields_of(type(value))}
    return ObjectSnapshot(items_of(value), fields)


def restore(value: Any, state: ObjectSnapshot) -> None:
    if state.items is not None:
        fill(value, state.items)
    for field, item in state.fields.items():
        set_field(value, field, item)
