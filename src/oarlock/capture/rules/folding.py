"""Constant folding: calls of pure functions on plain data.

On constants the call is made once, now. On what varies it is made again by every call, among the
guards, and its result is one more value from outside.
"""

import decimal
from typing import Any

import numpy as np

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.guards.expr import Code
from oarlock.capture.guards.guard_set import brief
from oarlock.capture.interpreter.machine import Raised
from oarlock.capture.polyfills import views
from oarlock.capture.polyfills.builtins import Range
from oarlock.capture.rules import arrays
from oarlock.capture.rules.late_calls import late_call
from oarlock.capture.state import dicts, kinds, lists, numbers
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor
from oarlock.host import tensors

_DEEPEST = 50


class NotPlain(Unsupported):
    """An argument holds a tensor, or an object with behaviour of its own."""


class FoldArguments:
    """Turns a nest of values into the real data of this call, and into code for any call."""

    def __init__(self, ctx: Context, function: Any) -> None:
        self.ctx, self.name = ctx, brief(function)
        self.has_varying = False
        self.has_outside = False
        self.has_arrays = False
        self.traced_arrays: list[Any] = []

    def real(self, value: Any, depth: int = 0) -> Any:
        ctx = self.ctx
        value = ctx.resolve(value)
        cls = type(value)
        if cls is decimal.Decimal:  # What is computed from it depends on the thread's context.
            self.has_outside = True
        if cls is not tuple and kinds.is_constant(value):
            return value
        if cls is SymbolicScalar:
            if value.kind in (bool, np.bool_) and not numbers.is_early(ctx, value):
                return numbers.specialize(ctx, value)
            numbers.origin_of(ctx, value)
            self.has_varying = True
            return value.hint
        if cls is np.ndarray and not value.dtype.hasobject:
            return self._array(value)
        if depth < _DEEPEST and (parts := self._parts(value)) is not None:
            return _MAKERS[cls]([self.real(part, depth + 1) for part in parts])
        if cls is SymbolicTensor:
            raise NotPlain("tensor-to-python", f"`{self.name}` reads the elements of a tensor")
        what = kinds.type_of(value).__name__
        raise NotPlain("unknown-function", f"`{self.name}` is not traced for a {what}")

    def _array(self, array: Any) -> Any:
        is_outside = id(array) in self.ctx.heap.outside
        self.has_arrays, self.has_outside = True, self.has_outside or is_outside
        if not is_outside:
            self.traced_arrays.append(array)
        # A write fails, and so becomes a break.
        return arrays.read_only(array) if is_outside or self.ctx.heap.is_forked else array

    def _parts(self, value: Any) -> Any:
        cls = type(value)
        if cls is dict:
            return list(dicts.entries_of(self.ctx, value).items())
        if cls is Range:
            return value.start, value.stop, value.step
        if cls is views.TableView:
            return dicts.entries_of(self.ctx, value.table), value.kind
        if cls in (list, set, tensors.Size):
            return list(lists.contents(self.ctx, value))
        return kinds.parts_of(value) if cls in (tuple, slice) else None

    def code(self, value: Any) -> str:
        ctx = self.ctx
        value = ctx.resolve(value)
        if kinds.is_constant(value):
            return ctx.guards.constant(value)
        if type(value) is SymbolicScalar:
            if numbers.is_early(ctx, value):
                return numbers.origin_of(ctx, value).code
            return ctx.guards.constant(numbers.specialize(ctx, value))
        if type(value) is np.ndarray:
            entry = ctx.heap.outside.get(id(value))
            return entry.origin.code if entry else f"{ctx.guards.constant(value.copy())}.copy()"
        parts = ", ".join(self.code(part) for part in self._parts(value))
        return f"{ctx.guards.constant(_MAKERS[type(value)])}([{parts}])"

    def call_code(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Code:
        parts = [self.code(argument) for argument in args]
        if not kwargs:
            return self.ctx.guards.call(function, *parts)
        parts += [f"**{{{name!r}: {self.code(value)}}}" for name, value in kwargs.items()]
        return f"{self.ctx.guards.constant(function)}({', '.join(parts)})"


_MAKERS: dict[type, Any] = {
    **{cls: cls for cls in (tuple, list, set, dict, tensors.Size)},
    slice: lambda parts: slice(*parts),
    Range: lambda parts: range(*parts),
    views.TableView: lambda parts: views.real_view(*parts),
}


def _is_plain_result(value: Any) -> bool:
    if type(value) in (tuple, list, set, tensors.Size):
        return all(map(_is_plain_result, value))
    if type(value) is dict:
        return _is_plain_result(list(value.items()))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    parts = kinds.parts_of(value)
    return kinds.is_constant(value) if parts is None else _is_plain_result(tuple(parts))


def fold(
    ctx: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], query: bool = False
) -> Any:
    """Folds a pure call. A `query` reads state of its own, so every call has to ask again."""
    if (late := late_call(ctx, function, args, kwargs)) is not None:
        return late
    reader = FoldArguments(ctx, function)
    real_args = [reader.real(argument) for argument in args]
    real_kwargs = {name: reader.real(argument) for name, argument in kwargs.items()}
    varies = query or reader.has_varying or reader.has_outside
    for argument in (*args, *kwargs.values()) if reader.traced_arrays else ():
        if kinds.type_of(argument) is str:  # A dtype or an order decides between a view and a copy.
            numbers.specialize(ctx, argument)
    code = reader.call_code(function, args, kwargs) if varies else ""
    if varies and reader.has_arrays:  # The call that every run repeats must write to no array.
        real_args, real_kwargs = arrays.map_arrays(arrays.read_only, (real_args, real_kwargs))
    try:
        if reader.has_arrays or type(function) is np.ufunc:
            with np.errstate(all="raise", under="ignore"):  # Eager warns, so the call must be real.
                result = function(*real_args, **real_kwargs)
        else:
            result = function(*real_args, **real_kwargs)
    except Exception as error:
        if varies or reader.has_arrays or isinstance(error, FloatingPointError | Warning):
            if reader.has_arrays and arrays.works_on_copies(function, real_args, real_kwargs):
                raise arrays.refuse_write(ctx, reader.name) from None
            raise will_raise(f"`{reader.name}` raises or warns") from None
        raise Raised(without_history(error)) from None
    # A call that varies is given a copy, so even an argument that it returns is not the trace's.
    given = () if varies else (real_args, real_kwargs)
    if viewed := arrays.viewed_by(result, reader.traced_arrays, given):
        arrays.note_views(ctx, viewed, varies)
    if varies:
        is_value = kinds.is_constant(result)
        origin = ctx.guards.read(code, ctx.inputs.call_path(reader.name), is_value)
        return ctx.inputs.lift(origin, result, reader.has_varying)
    if not _is_plain_result(result):
        raise Unsupported("unknown-function", f"`{reader.name}` gives a {type(result).__name__}")
    return result


def folded(ctx: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rule of a pure function."""
    return fold(ctx, function, args, kwargs)


def queried(ctx: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rule of a function that reads state of its own, and changes none."""
    return fold(ctx, function, args, kwargs, query=True)


def fold_constants(ctx: Context, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The result if all arguments are constant data, or else NotImplemented."""
    reader = FoldArguments(ctx, function)
    try:
        real_args, real_kwargs = reader.real(args), reader.real(kwargs)
    except Unsupported:
        return NotImplemented
    if reader.has_varying or reader.has_arrays or reader.has_outside:
        return NotImplemented
    return natively(function, *real_args, **real_kwargs)


def natively(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call for real, on the trace's own objects. What it raises, the traced code raises."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Raised(without_history(error)) from None


def without_history(error: BaseException) -> BaseException:
    error.__context__ = None
    return error.with_traceback(None)
