"""Python's operations on symbolic scalars, as sizes, as conditions or in the graph."""

import dataclasses
import math
import operator
from typing import Any

import numpy as np

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state import overflow
from oarlock.capture.state.context import Context
from oarlock.capture.state.kinds import type_of
from oarlock.capture.state.numbers import (
    BUILTIN_KINDS,
    as_kind,
    as_value,
    flag,
    from_data,
    integer,
    is_early,
    is_late,
    item_of,
    kind_of,
    late,
    origin_of,
    size_of,
    specialize,
)
from oarlock.capture.state.values import SymbolicScalar
from oarlock.graph import DType, Size, Value, sizes
from oarlock.ops import primitives as p

_ON_SIZES: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    "min": sizes.minimum,
    "max": sizes.maximum,
    "abs": lambda a: sizes.maximum(a, -a),
    "pos": lambda a: a,
    "invert": lambda a: -a - 1,
}
_COMPARISONS: dict[str, Any] = {
    "eq": sizes.equal,
    "ne": lambda a, b: sizes.equal(a, b).negated(),
    "ge": sizes.at_least,
    "le": lambda a, b: sizes.at_least(b, a),
    "gt": lambda a, b: sizes.at_least(a, b + 1),
    "lt": lambda a, b: sizes.at_least(b, a + 1),
}
_ON_VALUES: dict[str, Any] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")
    },
    **{"eq": p.equal, "ne": lambda a, b: ~p.equal(a, b), "abs": p.absolute, "pos": lambda a: a},
    **{"truediv": p.divide, "mod": p.remainder, "pow": p.power},
    "floordiv": lambda a, b: p.rint(p.divide(a - p.remainder(a, b), b)),
    **{"and": p.bit_and, "or": p.bit_or, "xor": p.bit_xor},
    "min": lambda a, b: p.select(b < a, b, a),
    "max": lambda a, b: p.select(b > a, b, a),
    **{name: getattr(p, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "erf")},
    "fabs": p.absolute,
    "isnan": lambda a: ~p.equal(a, a),
    "isinf": lambda a: p.equal(p.absolute(a), math.inf),
    "isfinite": lambda a: p.absolute(a) < math.inf,
}
_FLOAT_RESULTS = {"pow", "sqrt", "exp", "log", "sin", "cos", "tanh", "erf"}
MATH_FUNCTIONS = (*sorted(_FLOAT_RESULTS), "fabs", "isnan", "isinf", "isfinite")
_MOST_TERMS = 8
_BOUNDED_ITERATORS = ("RangeIterator.", "SequenceIterator.", "Reversed.")


def compute(ctx: Context, name: str, *operands: Any) -> Any:
    """An operation on numbers, some of which vary; NotImplemented if Python should make it."""
    if any(type_of(operand) in BUILTIN_KINDS for operand in operands):
        return _on_numpy(ctx, name, operands)
    kinds = {kind_of(operand) for operand in operands}
    if None in kinds:
        return NotImplemented
    if kinds <= {int, bool} and (result := _on_integers(ctx, name, operands)) is not NotImplemented:
        return result
    if (
        all(type(x) is not SymbolicScalar or is_early(ctx, x) for x in operands)
        or name not in _ON_VALUES
    ):
        return NotImplemented
    is_bitwise = name in ("and", "or", "xor")
    if (is_bitwise and float in kinds) or (name == "pow" and float not in kinds):
        return NotImplemented
    if name in ("min", "max") and len(kinds) > 1:
        return NotImplemented
    kind = (bool if kinds == {bool} else int) if is_bitwise else float
    ctx.builder.location = ctx.user_location()
    values = [as_value(ctx, operand, kind) for operand in operands]
    result = _ON_VALUES[name](*values)
    if name in _COMPARISONS and kinds == {int, float} and not ctx.request.sizes_are_free:
        _check_exact(ctx, *sorted(operands, key=lambda x: kind_of(x) is float))
    if name in ("truediv", "mod"):
        p.check(~p.equal(values[1], 0), "division by zero")
    elif name in (*_FLOAT_RESULTS, "floordiv"):  # Where C gives NaN or an infinity, Python raises.
        p.check(p.absolute(result) < math.inf, f"`{name}` of a number that is out of its range")
    number = from_data(ctx, result, _hint(name, operands))
    if name == "and" and number.size is not None:
        masks = [x for x in operands if type(x) is int and x >= 0]
        for mask in masks:
            ctx.inputs.bounds.note_bound(number.size, mask)
    return number


def _check_exact(ctx: Context, whole: Any, real: Any) -> None:
    """Checks a comparison of an int with a float. Python's is exact; the graph rounds the int."""
    is_small = type(real) is float and not 2**53 <= abs(real) < math.inf
    if not is_small and ctx.inputs.bounds.magnitude(size_of(ctx, whole)) > 2**53:
        rounded = as_value(ctx, whole, float)
        is_clear = (p.absolute(rounded) < 2.0**53) | ~p.equal(rounded, as_value(ctx, real))
        p.check(is_clear, "an int is too large to compare with a float")


def _on_numpy(ctx: Context, name: str, operands: tuple[Any, ...]) -> Any:
    """As on Python's numbers, where NumPy gives the same value in a class of its own."""
    if name in ("min", "max") and len(set(map(type_of, operands))) > 1:
        return NotImplemented
    if not any(is_late(ctx, x) or kind_of(x) in BUILTIN_KINDS for x in operands):
        return NotImplemented
    if not all(type_of(x) in BUILTIN_KINDS or kind_of(x) for x in operands):
        return NotImplemented
    plain = [
        item_of(ctx, x)
        if type(x) is SymbolicScalar
        else x.item()
        if isinstance(x, np.generic)
        else x
        for x in operands
    ]
    if name == "invert" and type_of(operands[0]) is np.bool_:
        return (
            as_kind(compute(ctx, "xor", plain[0], True), np.bool_)
            if is_late(ctx, plain[0])
            else NotImplemented
        )
    try:
        kind = type(_function(name)(*(type_of(x)(1) for x in operands)))
    except TypeError:
        return NotImplemented
    result = compute(ctx, name, *plain)
    if kind_of(result) is not BUILTIN_KINDS.get(kind, kind) or getattr(result, "origin", None):
        return NotImplemented
    if kind is np.int64 and abs(getattr(result, "hint", result)) > overflow.INT64_MAX:
        return NotImplemented
    if (
        kind is np.float64
        and name in ("add", "sub", "mul", "truediv")
        and not ctx.request.sizes_are_free
    ):
        is_finite = _ON_VALUES["isfinite"]
        a, b, value = (as_value(ctx, x, float) for x in (*plain, result))
        p.check(is_finite(value) | ~(is_finite(a) & is_finite(b)), "NumPy warns of an overflow")
    return as_kind(result, kind)


def _function(name: str) -> Any:
    function = {"min": min, "max": max}.get(name) or getattr(operator, f"__{name}__", None)
    return function or getattr(math, name)


def _hint(name: str, operands: tuple[Any, ...]) -> Any:
    try:
        hint = _function(name)(*(getattr(x, "hint", x) for x in operands))
    except (ArithmeticError, ValueError):
        return None
    return None if type(hint) is complex else hint


def _on_integers(ctx: Context, name: str, operands: tuple[Any, ...]) -> Any:
    if name == "pow" and type(operands[1]) is int and 0 <= operands[1] <= 8:
        power = 1
        for _ in range(operands[1]):
            power = compute(ctx, "mul", power, operands[0])
        return power
    if name in ("lshift", "rshift") and type(operands[1]) is int and 0 <= operands[1] < 63:
        name, operands = "mul" if name == "lshift" else "floordiv", (operands[0], 1 << operands[1])
    if name not in _ON_SIZES and name not in _COMPARISONS:
        return NotImplemented
    if name in ("min", "max") and any(kind_of(x) is bool for x in operands):
        return NotImplemented
    terms = [size_of(ctx, operand) for operand in operands]
    ctx.builder.location = ctx.user_location()
    if name in _COMPARISONS:
        return _compare(ctx, name, *terms)
    if name in ("floordiv", "mod"):
        is_zero = flag(sizes.equal(terms[1], 0))
        if specialize(ctx, is_zero) or sizes.hint(terms[1]) == 0:
            raise Unsupported("raises", "an int is divided by zero")
    size = _ON_SIZES[name](*terms)
    if type(result := integer(size)) is not SymbolicScalar:
        return result
    is_known = is_early(ctx, result)
    if is_known and not ctx.inputs.bounds.stays_small(size):
        return _in_python(ctx, result)
    if is_known and all(symbol.low < 0 for symbol in sizes.symbols_in(terms)):
        return result
    if name in ("min", "max", "pos") or ctx.inputs.bounds.magnitude(size) <= overflow.LIMIT:
        return result
    if name in ("floordiv", "mod"):
        return _divided(ctx, name, result, *terms)
    return _checked(ctx, name, result, terms)


def _in_python(ctx: Context, number: SymbolicScalar) -> Any:
    """An early number as one that the guards compute."""
    return ctx.inputs.lift(origin_of(ctx, number), number.hint, varies=True)


def _compare(ctx: Context, name: str, a: Size, b: Size) -> Any:
    """Compares two ints. A condition tests the difference, which may wrap though both sides fit."""
    test = flag(_COMPARISONS[name](a, b))
    if type(test) is not SymbolicScalar:
        return test
    assert test.condition is not None
    if is_early(ctx, test):
        return test if ctx.inputs.bounds.stays_small(test.condition.size) else _in_python(ctx, test)
    if ctx.inputs.bounds.magnitude(test.condition.size, 2**63) <= overflow.INT64_MAX:
        return test
    values = (as_value(ctx, integer(side)) for side in (a, b))
    return dataclasses.replace(test, value=_ON_VALUES[name](*values))


def _checked(ctx: Context, name: str, result: SymbolicScalar, terms: list[Size]) -> Any:
    """A sum, a product or a negation that may not fit, with a check if it needs one."""
    is_step = name != "mul" and (
        len(terms) == 1 or min(ctx.inputs.bounds.magnitude(term) for term in terms) <= overflow.STEP
    )
    if is_step and (not ctx.inputs.bounds.has_wide_ints or _is_position(ctx)):
        return result
    is_known = is_early(ctx, result)
    operation = _ON_VALUES["neg" if name == "invert" else name]
    rough = operation(*(as_value(ctx, integer(term), float) for term in terms))
    # Early ints are compared by their difference, which has to fit too.
    _check_range(rough, 2**62 if is_known else overflow.LIMIT)
    assert result.size is not None
    is_simple = len(result.size.terms) <= _MOST_TERMS and all(
        abs(coefficient) <= 2**53 for _, coefficient in result.size.terms
    )
    if is_known or is_simple or name == "invert":
        return result
    return late(operation(*(as_value(ctx, integer(term)) for term in terms)), result.hint)


def _is_position(ctx: Context) -> bool:
    """Whether the int is the place of an iterator in its range, which ends within an int64."""
    name = ctx.frames[-1].routine.code.co_qualname
    return ctx.frames[-1].routine.is_polyfill and name.startswith(_BOUNDED_ITERATORS)


def _divided(ctx: Context, name: str, result: SymbolicScalar, a: Size, b: Size) -> Any:
    """A quotient or a remainder that is not known to be small."""
    bounds = ctx.inputs.bounds
    if name == "floordiv" and bounds.has_wide_ints and not sizes.at_least(b, 0).decided():
        _check_range(as_value(ctx, integer(a), float), overflow.LIMIT)  # The least int, by -1.
    is_safe = bounds.divides_safely(a // b, a)
    if is_early(ctx, result):
        return result if is_safe else _in_python(ctx, result)
    if is_safe and name == "floordiv":
        return result
    # A symbol of its own keeps the bound of a remainder, and later polynomials short.
    key = name, a, b
    if key not in ctx.facts:
        dividend, divisor = as_value(ctx, integer(a)), as_value(ctx, integer(b))
        quotient = p.floor_divide(dividend, divisor)
        value = quotient if name == "floordiv" else dividend - quotient * divisor
        ctx.facts[key] = late(value, result.hint)
        bound = bounds.magnitude(a if name == "floordiv" else b)
        if bound < overflow.LIMIT:
            bounds.note_bound(ctx.facts[key].size, bound)
    return ctx.facts[key]


def _check_range(rough: Value, limit: int) -> None:
    p.check(p.absolute(rough) < float(limit), "an int does not fit in 64 bits")


def truncate(ctx: Context, number: SymbolicScalar, rounding: Any = None) -> Any:
    """`int(number)` of a late float, after `rounding` it in some other way if that is given."""
    value = as_value(ctx, number)
    p.check(p.absolute(value) < float(overflow.LIMIT), "a float that is too large for an int64")
    hint = int(number.hint) if abs(number.hint) < 2**31 else None
    return late(p.cast(rounding(value) if rounding else value, DType.INT64), hint)
