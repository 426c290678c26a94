"""Finds all that a call may read or change, without running any of the user's code."""

import collections
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from paddle.nn import Layer

from oarlock.api.static_function import StaticFunction, Unbound
from oarlock.capture.interpreter.frames import is_library
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, layout
from oarlock.host import eager
from oarlock.host.names import LAYER_TABLES

_OPAQUE_PACKAGES = frozenset({*sys.stdlib_module_names, "numpy", "oarlock"})
"""Packages whose objects are files, locks, loggers and the like, whose state is not the model's."""

_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    StaticFunction: ("class_instance", "_function"),
    Unbound: ("function",),
}


class Binding(NamedTuple):
    """One name in the globals of a module."""

    namespace: dict[str, Any]
    name: str


class _Attributes(NamedTuple):
    """A dict whose keys the user writes after a dot."""

    table: dict[str, Any]
    inlined: tuple[str, ...] = ()


def reach(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value by the path that the user would write. An object with parts comes only once."""
    pending, seen = collections.deque(roots.items()), set[Any]()
    while pending:
        path, value = pending.popleft()
        target = value.table if type(value) is _Attributes else value
        key = (id(value.namespace), value.name) if type(value) is Binding else id(target)
        if key not in seen:
            yield path, target
            if parts := list(_parts(path, value)):
                seen.add(key)
                pending += parts


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _module_of(cls: type) -> str:
    return _package(kinds.class_dict(cls).get("__module__", "builtins"))


def is_users_class(value: Any) -> bool:
    is_class = issubclass(type(value), type)
    return is_class and _module_of(value) not in _OPAQUE_PACKAGES and _module_of(value) != "paddle"


def slots_of(value: Any) -> list[Any]:
    cls = type(value)
    if cls is not types.CellType and _module_of(cls) in _OPAQUE_PACKAGES:
        return []
    return list(filter(layout.holds_anything, layout.fields_of(cls)))


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if cls in kinds.SCALARS or issubclass(cls, eager.Tensor):
        return
    if cls is Binding:
        yield path, value.namespace.get(value.name, ABSENT)
    elif cls is _Attributes:
        for name, item in list(value.table.items()):
            yield (path, _Attributes(item)) if name in value.inlined else (f"{path}.{name}", item)
    elif cls is types.FunctionType:
        yield from _function_parts(path, value)
    elif wrapper := next((base for base in _WRAPPERS if issubclass(cls, base)), None):
        yield from ((f"{path}.{name}", getattr(value, name)) for name in _WRAPPERS[wrapper])
    elif is_users_class(value):
        for name, item in list(kinds.class_dict(value).items()):
            if name != "__slotnames__":  # A cache of `copy` and `pickle`.
                yield f"{value.__name__}.{name}", item
        yield from ((base.__name__, base) for base in kinds.mro(value)[1:])
    elif not issubclass(cls, type):
        yield from _object_parts(path, value)


def _object_parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    items = list(tuple.__iter__(value)) if issubclass(cls, tuple) else layout.items_of(value)
    if type(items) is dict:
        for position, (key, item) in enumerate(items.items()):
            yield f"{path}[{repr(key) if type(key) in (str, int) else f'#{position}'}]", item
    elif type(items) is list:
        yield from ((f"{path}[{position}]", item) for position, item in enumerate(items))
    for field in slots_of(value):
        name = path if cls is types.CellType else f"{path}.{field.__name__}"
        yield name, layout.get_field(value, field)
    is_layer = issubclass(cls, Layer)
    if is_layer or cls is types.SimpleNamespace or _module_of(cls) not in _OPAQUE_PACKAGES:
        if (attributes := layout.attribute_dict(value)) is not None:
            yield path, _Attributes(attributes, LAYER_TABLES * is_layer)
        yield cls.__name__, cls


def _function_parts(path: str, function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
    if is_library(code):
        return
    yield f"{path}.__defaults__", function.__defaults__
    yield f"{path}.__kwdefaults__", function.__kwdefaults__
    yield path, _Attributes(vars(function))
    names = dict.fromkeys(_names_in(code))
    for name in names:
        yield name, Binding(function.__globals__, name)
        module = function.__globals__.get(name)
        if type(module) is types.ModuleType:
            package = _package(vars(module).get("__name__"))
            if package not in _OPAQUE_PACKAGES and package != "paddle":
                yield from ((f"{name}.{attr}", Binding(vars(module), attr)) for attr in names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)
