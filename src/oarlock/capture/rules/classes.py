"""Tests of class, and the making of instances."""

import abc
import builtins as python
import collections
import functools
import types
import weakref
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.polyfills import library, protocols
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.attributes import special
from oarlock.capture.rules.containers import drained, members
from oarlock.capture.rules.folding import fold, natively
from oarlock.capture.rules.stand_ins import public_type
from oarlock.capture.rules.table import FOLLOW, add_rule_with, method, replace, rule
from oarlock.capture.state import dicts, kinds, layout, objects
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.kinds import type_of
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor


@rule(type)
def _type(ctx: Context, /, *args: Any) -> Any:
    if len(args) != 1:
        raise Unsupported("unsupported-code", "a class is made")
    return public_type(args[0])


def _class_test(ctx: Context, test: Any, hook: str, subject: Any, classes: Any, /) -> Any:
    if type(classes) is types.UnionType:
        classes = classes.__args__
    if type(classes) is tuple:
        is_plain = all(type(cls) is type for cls in classes) and test is isinstance
        if is_plain and _class_is_honest(ctx, subject):
            return issubclass(public_type(subject), classes)
        return tail(protocols.any_class, test, subject, classes)
    if test is isinstance and public_type(subject) is classes:
        return True
    return special(ctx, classes, hook, subject)


add_rule_with(isinstance, _class_test, isinstance, "__instancecheck__")
add_rule_with(issubclass, _class_test, issubclass, "__subclasscheck__")


def _class_is_honest(ctx: Context, subject: Any) -> bool:
    cls = type_of(subject)
    if type(subject) is SymbolicTensor or kinds.is_immutable_class(cls):
        return cls not in weakref.ProxyTypes
    is_default = lookup(ctx, cls, "__class__") is method(object, "__class__")
    return is_default and type(lookup(ctx, cls, "__getattribute__")) is types.WrapperDescriptorType


@rule(method(type, "__instancecheck__"))
def _is_instance(ctx: Context, cls: Any, subject: Any, /) -> Any:
    if cls in kinds.mro(public_type(subject)) or _class_is_honest(ctx, subject):
        return any(base is cls for base in kinds.mro(public_type(subject)))
    return tail(protocols.claims_class, subject, cls)


@rule(method(type, "__subclasscheck__"))
def _is_subclass(ctx: Context, cls: Any, subject: Any, /) -> Any:
    if not issubclass(type(subject), type):
        raise will_raise("`issubclass` is given what is not a class")
    return any(base is cls for base in objects.guarded_mro(ctx, subject))


@rule(abc.ABCMeta.__subclasscheck__)
def _is_virtual_subclass(ctx: Context, cls: Any, subclass: Any) -> Any:
    return fold(ctx, abc.ABCMeta.__subclasscheck__, (cls, subclass), {}, query=True)


@rule(abc.ABCMeta.__instancecheck__)
def _is_virtual_instance(ctx: Context, cls: Any, instance: Any) -> Any:
    if not _class_is_honest(ctx, instance):
        raise Unsupported("outside-state", "an object chooses its own `__class__`")
    return special(ctx, cls, "__subclasscheck__", public_type(instance))


@rule(callable)
def _callable(ctx: Context, value: Any, /) -> bool:
    is_size = type(value) is SymbolicScalar and value.shape is not None
    return is_size or lookup(ctx, type_of(value), "__call__") is not ABSENT


@rule(method(type, "__call__"))
def _instantiate(ctx: Context, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    base = kinds.native_base(cls)
    if kinds.is_polyfill_class(cls):
        return TailCall(protocols.initialized, (ctx.heap.track(object.__new__(cls)), *args), kwargs)
    if base in _BUILDABLE or base in _EXCEPTIONS:
        is_plain = lookup(ctx, cls, "__new__") is object.__new__
        if is_plain and (args or kwargs) and lookup(ctx, cls, "__init__") is object.__init__:
            raise will_raise(f"{cls.__name__}() takes no arguments")
        return TailCall(protocols.construct, (cls, *args), kwargs)
    if kinds.makes_data(cls):
        return fold(ctx, cls, args, kwargs)
    raise Unsupported("unknown-function", f"C code makes the instances of {cls.__name__}")


_BUILDABLE: set[type] = {object, tuple, *kinds.CONTAINERS, types.SimpleNamespace}
_BUILDABLE |= {collections.OrderedDict, collections.defaultdict}
_EXCEPTIONS: set[type] = {
    cls for cls in vars(python).values() if kinds.is_a(cls, type) and issubclass(cls, BaseException)
}


def _allocate(ctx: Context, base: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`base.__new__`, for a builtin class whose instances a trace can keep and rebuild."""
    if not issubclass(type(cls), type) or not issubclass(cls, base):
        raise will_raise("`__new__` is given another class")
    if lookup(ctx, cls, "__del__") is not ABSENT:
        raise Unsupported("unknown-function", f"a {cls.__name__} is made, and has a `__del__`")
    if base is tuple:
        if cls.__dictoffset__ and not hasattr(cls, "_fields"):
            raise Unsupported("unknown-function", f"a {cls.__name__} is a tuple with attributes")
        if (items := members(ctx, args[0] if args else ())) is None:
            return drained(tuple.__new__, 1, (cls, *args))
        return tuple.__new__(cls, items)
    if issubclass(base, BaseException):
        reads_arguments = issubclass(base, OSError | UnicodeError | SyntaxError)
        if issubclass(base, BaseExceptionGroup) or (
            reads_arguments and not kinds.is_constant(args)
        ):
            raise will_raise(f"C code reads the arguments of a {base.__name__}")
        return ctx.heap.track(natively(base.__new__, cls, *args, **kwargs))
    if base is object and (args or kwargs) and lookup(ctx, cls, "__new__") is not object.__new__:
        raise will_raise("`object.__new__` takes no arguments")
    return ctx.heap.track(natively(base.__new__, cls))


def _start_exception(ctx: Context, start: Any, error: Any, /, *args: Any, **kwargs: Any) -> None:
    if id(error) in ctx.heap.outside:
        raise Unsupported("outside-state", "an older exception is initialised again")
    natively(start, ctx.heap.touch(error), *args, **kwargs)


for _base in _BUILDABLE | _EXCEPTIONS:
    if "__new__" in vars(_base):
        add_rule_with(_base.__new__, _allocate, _base)
    if issubclass(_base, BaseException) and "__init__" in vars(_base):
        add_rule_with(method(_base, "__init__"), _start_exception, method(_base, "__init__"))


@rule(method(object, "__init__"))
def _start_object(ctx: Context, instance: Any, /, *args: Any, **kwargs: Any) -> None:
    if (args or kwargs) and lookup(ctx, type_of(instance), "__init__") is not object.__init__:
        raise will_raise("`object.__init__` takes no arguments")


@rule(method(object, "__reduce_ex__"))
def _reduce(ctx: Context, instance: Any, protocol: Any, /) -> Any:
    cls = type_of(instance)
    if type(protocol) is not int or protocol < 2 or kinds.is_data(instance):
        return FOLLOW
    if lookup(ctx, cls, "__reduce__") is not object.__reduce__:
        return special(ctx, instance, "__reduce__")
    is_plain = kinds.native_base(cls) in (object, list, dict, tuple) and not layout.fields_of(cls)
    if not is_plain or lookup(ctx, cls, "__getnewargs_ex__") is not ABSENT:
        return FOLLOW
    return tail(library.reduce_object, instance)


@rule(method(object, "__getstate__"))
def _state(ctx: Context, instance: Any, /) -> Any:
    """`__getstate__` of an object that has no slots."""
    cls = type_of(instance)
    has_slots = layout.fields_of(cls) or lookup(ctx, cls, "__slotnames__") not in (ABSENT, [])
    if has_slots or kinds.native_base(cls) not in _BUILDABLE:
        return FOLLOW
    table = objects.instance_dict(ctx, instance)
    return None if table is None else dicts.entries_of(ctx, table) or None


replace(method(set, "__reduce__"), library.reduce_set)
replace(method(collections.OrderedDict, "__reduce__"), library.reduce_ordered_dict)
replace(method(collections.defaultdict, "__reduce__"), library.reduce_default_dict)
replace(method(collections.deque, "__reduce__"), library.reduce_deque)


@rule(method(BaseException, "with_traceback"))
def _with_traceback(ctx: Context, error: Any, traceback: Any, /) -> Any:
    objects.set_field(ctx, error, method(BaseException, "__traceback__"), traceback)
    return error


@rule(*{cls.__str__ for cls in (BaseException, KeyError, AttributeError, NameError)})
def _exception_text(ctx: Context, error: Any, /) -> Any:
    args = objects.get_field(ctx, error, method(BaseException, "args"))
    if len(args) != 1:
        return tail(str, args or "")
    return tail(repr if isinstance(error, KeyError) else str, args[0])


def _collect(ctx: Context, cls: Any, /, *args: Any) -> Any:
    items = members(ctx, args[0] if args else (), may_grow=cls is list)
    if len(args) > 1:
        raise will_raise(f"{cls.__name__}() takes one argument")
    if cls is tuple and args and type(args[0]) is tuple:
        return args[0]
    if items is None:
        return drained(cls, 0, args)
    if cls is frozenset:
        return fold(ctx, frozenset, (items,), {})
    return cls(items)


for _base in (list, tuple, frozenset):
    add_rule_with(_base, _collect, _base)


def _composite(ctx: Context, cls: Any, /, *args: Any) -> Any:
    if cls is types.MethodType and len(args) == 2 and not _callable(ctx, args[0]):
        raise will_raise("a method is made of what cannot be called")
    return natively(cls, *args)


for _base in (slice, types.MethodType):
    add_rule_with(_base, _composite, _base)


@rule(functools.partial)
def _partial(ctx: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _callable(ctx, function):
        raise will_raise("`partial` is given what cannot be called")
    if type(function) is functools.partial and not dicts.has_entries(ctx, vars(function)):
        keywords = dicts.entries_of(ctx, function.keywords)
        function, args, kwargs = function.func, function.args + args, keywords | kwargs
    return natively(kinds.assemble, functools.partial, (function, args, kwargs, {}))
