"""Decides what a call is: a rule, a frame to interpret, a node, a pure function, or a break."""

import functools
import inspect
import re
import types
from typing import Any

import numpy as np

from oarlock.capture.breaks import Break, Unsupported, will_raise
from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import brief
from oarlock.capture.interpreter.arguments import bind_arguments, default_of
from oarlock.capture.interpreter.bytecode import UnknownOpcode
from oarlock.capture.interpreter.eager import LiveGenerator
from oarlock.capture.interpreter.frames import Frame, Routine, Scope, ignore_code, routine_of
from oarlock.capture.polyfills import generators, opcodes
from oarlock.capture.polyfills.markers import ABSENT, NULL
from oarlock.capture.rules import attributes, caches, kernels, metadata
from oarlock.capture.rules.folding import fold, natively
from oarlock.capture.rules.table import (
    FOLLOW,
    RULES,
    add_rule,
    is_refusal_of_arguments,
    method,
    rule,
)
from oarlock.capture.rules.whole_calls import run_callers_eagerly
from oarlock.capture.state import dicts, kinds, lifetimes, objects
from oarlock.capture.state.context import NO_RESULT, Context, Refused, TailCall
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.values import Choice, SymbolicScalar, SymbolicTensor
from oarlock.host import jit
from oarlock.host import tensors as host
from oarlock.host.kernels import is_op, kernel_of

FORCE_DYNAMIC = "_oarlock_force_dynamic"
"""The attribute that `force_dynamic` leaves on a function."""

_PURE_MODULES = re.compile(r"c?math|unicodedata|re|textwrap|numpy(\.(?!random|testing).*)?")
_IMPURE_NAMES = re.compile(
    r"(load|save|set|get|genfrom|from(?=file)|to(?=file)|dump|memmap|errstate|printoptions).*"
)
_PURE_BUILTINS = {id(f) for f in (ord, chr, bin, hex, oct, ascii, str.maketrans, bytes.fromhex)}
_OPAQUE_MODULES = re.compile(
    r"(logging|random|threading|_?io|os|subprocess|socket|time|warnings|json|pickle|traceback|pdb"
    r"|importlib|_frozen_importlib.*|pathlib|tempfile|shutil|queue|asyncio|numpy|weakref|gc"
    r"|paddle\.jit)(\..*)?"
)
"""Modules that are not inlined, since that would only end in a break a little later."""
_ENVIRONMENT = ("_Environ.", "_createenviron.", "getenv")
_READING = ("__repr__", "__hash__", "__sizeof__")
_C_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_DISPATCH = functools.singledispatch(len).dispatch.__code__


def call(ctx: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call, a `TailCall` to go on with, or NO_RESULT if it has pushed a frame."""
    if ctx.effects.finalizable:
        lifetimes.break_if_dropped(ctx, (function, *args, *kwargs.values()))
    function = ctx.resolve(function)
    cls = type(function)
    if cls is types.MethodType:
        return TailCall(function.__func__, (function.__self__, *args), kwargs)
    if cls is host.InstanceMethod:
        return TailCall(function.__func__, args, kwargs)
    body = RULES.get(id(function))
    if body is not None or cls is not types.FunctionType:
        if Choice in map(type, args):
            args = tuple([ctx.resolve(argument) for argument in args])
        if kwargs:
            kwargs = {name: ctx.resolve(argument) for name, argument in kwargs.items()}
    if body is not None:
        try:
            result = body(ctx, *args, **kwargs)
        except TypeError as error:
            if is_refusal_of_arguments(error):
                raise will_raise(f"`{brief(function)}` does not take these arguments") from None
            raise
        if result is not FOLLOW:
            return result
    if cls is types.FunctionType:
        return _call_python(ctx, function, args, kwargs)
    if kernel := kernel_of(function):
        return kernels.call(ctx, kernel, function, args, kwargs)
    is_slot = cls is types.WrapperDescriptorType
    if is_slot and (result := attributes.call_slot(ctx, function, args)) is not FOLLOW:
        return result
    if cls in _C_METHODS or cls in kinds.BOUND_BUILTINS or cls in (np.ufunc, type(np.sum)):
        return _call_c(ctx, function, args, kwargs)
    if cls is SymbolicScalar and function.shape is not None:
        return natively(metadata.call_size, function, *args, **kwargs)
    if cls is caches.CachedFunction:
        return caches.call_cached(ctx, function, args, kwargs)
    if issubclass(cls, type) and kinds.makes_data(function):
        return fold(ctx, function, args, kwargs)
    return attributes.special(ctx, function, "__call__", *args, **kwargs)


def _is_pure(function: Any) -> bool:
    module = "numpy" if type(function) is np.ufunc else getattr(function, "__module__", None)
    is_in_module = _PURE_MODULES.fullmatch(str(module)) is not None
    return is_in_module and not _IMPURE_NAMES.fullmatch(function.__name__)


def _call_c(ctx: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, receiver = function.__name__, args[0] if args else None
    if type(function) in _C_METHODS:
        is_of_data = kinds.is_data(receiver) or kinds.is_constant(receiver) or name in _READING
        is_pure = is_of_data and not (
            type(receiver) is np.ndarray and _IMPURE_NAMES.fullmatch(name)
        )
    else:
        is_pure = id(function) in _PURE_BUILTINS or _is_pure(function)
        is_pure = is_pure or host.is_query_of_value(receiver, function)
    if is_pure and name not in ("__call__", "__init__", "__setattr__", "__subclasses__"):
        return fold(ctx, function, args, kwargs)
    if is_op(function):
        raise Unsupported("unsupported-op", f"`{name}` cannot be part of a graph")
    if type(receiver) is SymbolicTensor:
        kind = "autograd-state" if re.search("grad|hook|backward", name) else "tensor-to-python"
        raise Unsupported(kind, f"`{name}` needs the real tensor")
    raise Unsupported("unknown-function", f"`{name}` is a C function that is not traced")


def _call_python(ctx: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    entry, code = ctx.heap.outside.get(id(function)), function.__code__
    if entry and _is_forced_dynamic(function, args):
        raise Unsupported("force-dynamic", f"`{function.__name__}` is marked to run eagerly")
    try:
        routine = routine_of(code)
    except UnknownOpcode as error:
        raise Unsupported("unsupported-code", f"`{code.co_name}` has the opcode {error}") from None
    is_fixed = (
        routine.is_library
        and (entry is None or entry.is_constant)
        and id(function) not in ctx.heap.made
    )
    if entry and not is_fixed:
        ctx.inputs.pin(ctx.guards.attribute(entry.origin, "__code__"), code)
    if entry and not routine.is_library and jit.is_not_to_static(function):
        ignore_code(code)
    if not routine.is_polyfill:
        if entry and code is _DISPATCH:
            return fold(ctx, ctx.inputs.pin(entry.origin, function), args, kwargs, query=True)
        if routine.is_library and entry and _is_pure(function):
            return fold(ctx, ctx.inputs.pin(entry.origin, function), args, kwargs)
        if "f_locals" in code.co_names and not routine.is_library:
            reason = f"`{code.co_name}` may read the variables of its callers"
            run_callers_eagerly(ctx, Break("unsupported-code", reason, ctx.user_location()))
        _check_followable(routine, function)
    if cause := ctx.speculation_log.reason("real-call", (routine, ctx.calls)):
        raise Refused(cause)

    default = functools.partial(_default, ctx, function, is_fixed)
    if (slots := bind_arguments(routine, args, kwargs, default)) is None:
        raise will_raise(f"`{code.co_name}` does not take these arguments")
    if entry and not entry.is_constant:
        ctx.inputs.pin(ctx.guards.attribute(entry.origin, "__globals__"), function.__globals__)
    if function.__closure__:
        _adopt_cells(ctx, function, entry)
        slots[-len(function.__closure__) :] = function.__closure__
    ctx.frames.append(Frame(routine, Scope.of(function), slots, entry=(ctx.calls, ctx.work)))
    ctx.calls += 1
    return NO_RESULT


def _default(ctx: Context, function: Any, is_fixed: bool, key: int | str) -> Any:
    """A default for `bind_arguments`. Those of a function that `is_fixed` are unguarded."""
    if is_fixed:
        return ctx.inputs.trust(default_of(function, key))
    if isinstance(key, int):
        values = objects.get_field(ctx, function, method(types.FunctionType, "__defaults__")) or ()
        return values[key] if -key <= len(values) else NULL
    table = objects.get_field(ctx, function, method(types.FunctionType, "__kwdefaults__"))
    value = ABSENT if table is None else dicts.get_item(ctx, table, key)
    return NULL if value is ABSENT else value


def _adopt_cells(ctx: Context, function: Any, entry: OutsideObject | None) -> None:
    for index, cell in enumerate(function.__closure__):
        name = function.__code__.co_freevars[index]
        if entry and not entry.is_constant:
            cell_code = ctx.guards.item(expr.Attribute(entry.origin.code, "__closure__"), index)
            ctx.heap.adopt(cell, ctx.guards.read(cell_code, name))
        elif id(function) not in ctx.heap.made:
            ctx.heap.adopt(cell, path=name)


def _is_forced_dynamic(function: Any, args: tuple[Any, ...]) -> bool:
    receiver = type(args[0] if args else None)
    return FORCE_DYNAMIC in vars(function) or jit.is_forced_dynamic(function, receiver)


def _check_followable(routine: Routine, function: Any) -> None:
    code = routine.code
    if code.co_flags & _ASYNCHRONOUS:
        raise Unsupported("unsupported-code", f"`{code.co_name}` is asynchronous")
    if not code.co_flags & inspect.CO_OPTIMIZED:
        raise Unsupported("unsupported-code", f"`{code.co_name}` is not the code of a function")
    if routine.needs_real_frame:
        raise Unsupported("unsupported-code", f"`{code.co_name}` looks into its own frame")
    module = str(function.__globals__.get("__name__"))
    if (
        routine.is_library
        and _OPAQUE_MODULES.fullmatch(module)
        and not code.co_qualname.startswith(_ENVIRONMENT)
    ):
        raise Unsupported("unknown-function", f"`{module}.{code.co_qualname}` is not traced")


@rule(generators.Generator._resume, LiveGenerator._resume)
def _resume(ctx: Context, generator: Any, value: Any, is_error: bool) -> Any:
    ctx.machine.resume(generator, value, is_error)
    return NO_RESULT


add_rule(generators.is_unstarted, lambda ctx, position: generators.is_unstarted(position))


@rule(opcodes.bound)
def _bound(ctx: Context, value: Any, name: str, is_free: bool) -> Any:
    return natively(opcodes.bound, ctx.inputs.read(value), name, is_free)
