"""Sorts real objects by how a trace treats them."""

import collections
import decimal
import enum
import fractions
import functools
import gc
import math
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.capture.interpreter.frames import Position
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor, TensorName
from oarlock.host import tensors

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

SCALARS = frozenset({int, float, complex, str, bytes})
_ATOMS = {
    *SCALARS,
    *tensors.VALUE_TYPES,
    *(bool, type(None), type(...), type(NotImplemented), range, Position, types.TracebackType),
    *(re.Pattern, re.Match, decimal.Decimal, fractions.Fraction, np.finfo, np.iinfo),
    *(operator.itemgetter, operator.attrgetter, types.UnionType, types.GenericAlias),
}
_PINNED = (
    *(type, types.ModuleType, types.CodeType, enum.Enum, np.ufunc, type(np.sum), property),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, tensors.InstanceMethod),
)
_TOLD_BY_REPR = {
    *(range, np.datetime64, np.timedelta64, operator.itemgetter, operator.attrgetter),
    *tensors.PLACE_TYPES,
}
"""Types compared by `repr`: their `==` is identity, or holds for distinguishable values."""
CONTAINERS = (list, dict, set, collections.deque)
_BOUND_TYPES: dict[type, type] = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.ClassMethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}
BOUND_BUILTINS = (types.BuiltinFunctionType, types.MethodWrapperType)


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance`, without asking the object for its `__class__`: that may run the user's code."""
    return issubclass(type(value), classes)


def type_of(value: Any) -> type:
    """The type that the value has in eager."""
    cls = type(value)
    if cls is SymbolicTensor:
        return value.cls
    if cls is SymbolicScalar:
        return value.kind
    if cls is types.MethodType:
        return _BOUND_TYPES.get(type(value.__func__), cls)
    return str if cls is TensorName else cls


def is_scalar(value: Any) -> bool:
    """Whether the value is one that may become `SymbolicScalar`."""
    return type(value) in SCALARS or (
        issubclass(type(value), np.generic) and type(value) is not np.void
    )


def is_atom(value: Any) -> bool:
    """Whether the value is immutable, holds no other object, and is compared by value."""
    cls = type(value)
    if cls in _ATOMS or issubclass(cls, np.dtype) or is_scalar(value):
        return True
    if cls is frozenset or (issubclass(cls, tuple) and "n_fields" in vars(cls)):
        return all(map(is_constant, value))
    return False


def makes_data(cls: type) -> bool:
    return cls in _ATOMS or cls is np.ndarray or issubclass(cls, np.generic | np.dtype)


def is_data(value: Any) -> bool:
    """Whether C code may be asked about the value, since it has no behaviour of the user's."""
    return type(value) in (SymbolicScalar, np.ndarray) or is_atom(value)


def is_pinned(value: Any) -> bool:
    """Whether the value is part of the program rather than its data, and so known by identity."""
    cls = type(value)
    if cls is types.BuiltinFunctionType:
        return receiver_of(value) is None
    return issubclass(cls, _PINNED)


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return is_atom(value) or is_pinned(value)


def receiver_of(builtin: Any) -> Any:
    """The object that a C method is bound to, or None for a C function or a class method."""
    owner = builtin.__self__
    is_function = issubclass(type(owner), types.ModuleType) or type(owner).__name__ == "PyCapsule"
    if type(builtin) is types.BuiltinFunctionType and (is_function or is_a(owner, type)):
        return None
    return owner


def is_immutable_class(cls: type) -> bool:
    return bool(type.__dict__["__flags__"].__get__(cls) & _IMMUTABLE_TYPE)


def is_polyfill_class(cls: type) -> bool:
    """Whether the class is one of the polyfills, which nothing changes."""
    module = class_dict(cls).get("__module__")
    return type(module) is str and module.startswith("oarlock.capture.")


def mro(cls: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(cls)


def class_dict(cls: type) -> types.MappingProxyType[str, Any]:
    return type.__dict__["__dict__"].__get__(cls)


def behind(proxy: Any) -> Any:
    """The mapping that a `mappingproxy` shows."""
    return gc.get_referents(proxy)[0]


def native_base(cls: type) -> type:
    """The first class in the MRO whose instances C code makes."""
    return next(
        base
        for base in mro(cls)
        if getattr(class_dict(base).get("__new__"), "__self__", None) is base
        or not base.__flags__ & _HEAP_TYPE
    )


def same_atom(a: Any, b: Any) -> bool:
    """Equal in a way that no program could tell apart."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple:  # Guards compare the strides and paddings of every layer at every call.
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same_atom, a, b)))
    if type(a) is frozenset:
        return same_atom(tuple(a), tuple(b))
    if is_a(a, float | np.floating):
        return bool(math.copysign(1, a) == math.copysign(1, b) and (a == b or (a != a and b != b)))
    if type(a) in _TOLD_BY_REPR or is_a(a, complex | np.complexfloating | decimal.Decimal):
        return repr(a) == repr(b)
    return a is b or (is_atom(a) and bool(a == b))


def parts_of(value: Any) -> Sequence[Any] | None:
    """What an immutable object that holds others is made of."""
    cls = type(value)
    if cls is tuple:
        return value
    if cls is slice:
        return value.start, value.stop, value.step
    if cls is types.MethodType and callable(value.__func__):
        return value.__func__, value.__self__
    if cls is functools.partial:
        return value.func, value.args, value.keywords, vars(value)
    if cls is staticmethod or cls is classmethod:
        return (value.__func__,)
    return tuple(tuple.__iter__(value)) if is_bare_tuple(value) else None


def is_bare_tuple(value: Any) -> bool:
    """Whether it is a tuple with no attributes of its own, which its items are enough to make."""
    is_tuple = issubclass(type(value), tuple) and native_base(type(value)) is tuple
    return is_tuple and not getattr(value, "__dict__", None)


def assemble(cls: Any, parts: Sequence[Any]) -> Any:
    """The inverse of `parts_of`."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, parts)
    if cls is functools.partial:
        made: Callable[..., Any] = functools.partial(print)
        made.__setstate__(tuple(parts))  # type: ignore[attr-defined]
        return made
    return cls(*parts)
