"""Pure functions of numbers that only the graph knows.

Text is made after the graph has run, by whoever needs it. A number is computed within the graph,
by a call back into Python.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.capture.polyfills import opcodes
from oarlock.capture.state import dicts, kinds, lists, numbers
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicScalar
from oarlock.graph import TensorType
from oarlock.host import eager, tensors
from oarlock.host.kernels import PaddleOp
from oarlock.ops.calls import PaddleCall, Slot, call

_TEXT_MAKERS = {
    *map(id, (str, repr, opcodes.build_string, operator.add, operator.iadd, str.join)),
    *map(id, (format, int.__format__, float.__format__)),
}
_WITH_TEMPLATE = {*map(id, (operator.mod, str.__mod__, str.format))}
_TROUBLESOME: dict[type, Any] = {float: math.nan, int: -1, bool: True, str: ""}
_TROUBLESOME |= {x: x(_TROUBLESOME[builtin]) for x, builtin in numbers.BUILTIN_KINDS.items()}
"""If text can be made of these, it can be made of any value of the type."""


class _NoTemplate(Exception):
    """The value holds an object that may change, or run the user's code, before text is made."""


def late_call(
    ctx: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> SymbolicScalar | None:
    if id(function) in _TEXT_MAKERS or (id(function) in _WITH_TEMPLATE and type(args[0]) is str):
        return _text(ctx, function, args, kwargs)
    is_math = function is round or getattr(function, "__module__", None) == "math"
    return _number(ctx, function, args) if is_math and not kwargs else None


def _template(
    ctx: Context, value: Any, parts: list[SymbolicScalar]
) -> Callable[[Sequence[Any]], Any]:
    """What makes the value, as it is now, from the real ones of its varying `parts`."""
    value, position = ctx.resolve(value), len(parts)
    cls = type(value)
    if cls is SymbolicScalar:
        parts.append(value)
        return lambda given: given[position]
    if kinds.is_constant(value):
        return lambda given: value
    if cls is dict:
        items = list(dicts.entries_of(ctx, value).items())
    elif cls in (tuple, list, tensors.Size):
        items = lists.contents(ctx, value)
    else:
        raise _NoTemplate
    makers = [_template(ctx, item, parts) for item in items]
    return lambda given: cls([make(given) for make in makers])


def _text(ctx: Context, function: Any, args: Any, kwargs: Any) -> SymbolicScalar | None:
    is_spec = (
        getattr(function, "__name__", "").strip("_") == "format" and function is not str.format
    )
    if is_spec and not kinds.is_constant(args[1:]):
        return None
    parts: list[SymbolicScalar] = []

    def make(*given: Any) -> Any:
        real_args, real_kwargs = arguments(given)
        return function(*real_args, **real_kwargs)

    try:
        arguments = _template(ctx, (args, kwargs), parts)
    except (_NoTemplate, RecursionError):  # A list may hold itself.
        return None
    if not any(numbers.is_late(ctx, part) for part in parts):
        return None
    try:
        make(*(_TROUBLESOME.get(part.kind, part.hint) for part in parts))
        hint = make(*(part.hint for part in parts))
    except (TypeError, ValueError, OverflowError, LookupError, AttributeError, RecursionError):
        return None  # The template does not suit its arguments.
    return SymbolicScalar(str, hint, recipe=(make, *parts)) if type(hint) is str else None


def _number(ctx: Context, function: Any, args: tuple[Any, ...]) -> SymbolicScalar | None:
    """Not for ints alone: a loop that counts them is better unrolled. No file holds such a call."""
    has_float = any(numbers.is_late(ctx, x) and issubclass(x.kind, float) for x in args)
    if not has_float or ctx.request.sizes_are_free or not all(map(numbers.kind_of, args)):
        return None
    try:
        hint = function(*(getattr(x, "hint", x) for x in args))
    except (TypeError, ValueError, OverflowError):
        return None
    if (kind := np.float64 if type(hint) is np.float64 else numbers.kind_of(hint)) is None:
        return None
    dtype, classes = numbers.DTYPES[kind], [kinds.type_of(x) for x in args]

    def run(*real: Any) -> Any:
        return eager.from_array(np.array(function(*map(operator.call, classes, real)), dtype.value))

    ctx.builder.location = ctx.user_location()
    inputs = [numbers.as_value(ctx, x) for x in args]
    op = PaddleOp(f"python.{function.__name__}", run, True)  # Ordered, as it may raise.
    slots = tuple(Slot(index, True) for index in range(len(args)))
    attrs = PaddleCall(op, slots, {}, results=(0,)).attrs
    value = ctx.builder.add(call, inputs, [TensorType(dtype, ())], attrs).output
    return numbers.as_kind(numbers.from_data(ctx, value, hint), kind)
