"""Python's operations on numbers that vary, as sizes, as conditions or in the graph."""

import math
import operator
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state import overflow
from oarlock.capture.state.context import Context
from oarlock.capture.state.lifting import lift
from oarlock.capture.state.numbers import (
    as_value,
    flag,
    integer,
    is_early,
    kind_of,
    late,
    origin_of,
    size_of,
    specialize,
)
from oarlock.capture.state.values import Varying
from oarlock.graph import (
    DType,
    sizes,
)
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


def compute(ctx: Context, name: str, *operands: Any) -> Any:
    """An operation on numbers, some of which vary; NotImplemented if Python should make it."""
    kinds = {kind_of(operand) for operand in operands}
    if None in kinds:
        return NotImplemented
    if kinds <= {int, bool} and (result := _on_integers(ctx, name, operands)) is not NotImplemented:
        return result
    if all(type(x) is not Varying or is_early(ctx, x) for x in operands) or name not in _ON_VALUES:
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
    if name in ("truediv", "mod"):
        p.check(~p.equal(values[1], 0), "division by zero")
    elif name in (*_FLOAT_RESULTS, "floordiv"):  # Where C gives NaN or an infinity, Python raises.
        p.check(p.absolute(result) < math.inf, f"`{name}` of a number that is out of its range")
    return late(result, _hint(name, operands))


def _hint(name: str, operands: tuple[Any, ...]) -> Any:
    function = {"min": min, "max": max}.get(name) or getattr(operator, f"__{name}__", None)
    try:
        hint = (function or getattr(math, name))(*(getattr(x, "hint", x) for x in operands))
    except (ArithmeticError, ValueError):
        return None
    return None if type(hint) is complex else hint


def _on_integers(ctx: Context, name: str, operands: tuple[Any, ...]) -> Any:
    if name == "pow" and type(operands[1]) is int and 0 <= operands[1] <= 8:
        return _exact(ctx, integer(sizes.product([size_of(ctx, operands[0])] * operands[1])))
    if name in ("lshift", "rshift") and type(operands[1]) is int and 0 <= operands[1] < 63:
        name, operands = "mul" if name == "lshift" else "floordiv", (operands[0], 1 << operands[1])
    if name not in _ON_SIZES and name not in _COMPARISONS:
        return NotImplemented
    if name in ("min", "max") and any(kind_of(x) is bool for x in operands):
        return NotImplemented
    terms = [size_of(ctx, operand) for operand in operands]
    if name in _COMPARISONS:
        return _exact(ctx, flag(_COMPARISONS[name](*terms)))
    if name in ("floordiv", "mod"):
        is_zero = flag(sizes.equal(terms[1], 0))
        if specialize(ctx, is_zero) or sizes.hint(terms[1]) == 0:
            raise Unsupported("raises", "an int is divided by zero")
    return _exact(ctx, integer(_ON_SIZES[name](*terms)))


def _exact(ctx: Context, number: Any) -> Any:
    """Leaves to Python what it can compute, and what might wrap in the graph."""
    if type(number) is not Varying or not is_early(ctx, number):
        return number
    size = number.condition.size if number.condition else number.size
    assert size is not None
    if overflow.stays_small(ctx, size):
        return number
    return lift(ctx, origin_of(ctx, number), number.hint, varies=True)


def truncate(ctx: Context, number: Varying, rounding: Any = None) -> Any:
    """`int(number)` of a late float, after `rounding` it in some other way if that is given."""
    value = as_value(ctx, number)
    p.check(p.absolute(value) < 2.0**63, "a float that is too large for an int64")
    hint = int(number.hint) if abs(number.hint) < 2**31 else None
    return late(p.cast(rounding(value) if rounding else value, DType.INT64), hint)
