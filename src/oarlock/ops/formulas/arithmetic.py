"""Operators, comparisons and logic, with eager's promotion of dtypes and Python numbers."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph import DType, Polynomial, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_dtype, as_number
from oarlock.ops.formulas.idioms import (
    as_float,
    clipped,
    filled,
    instead_of,
    is_nan,
    with_gradient_of,
)
from oarlock.ops.operands import Scalar
from oarlock.ops.registry import (
    INFALLIBLE,
    SAFE,
    SAFE_IF_FITTING,
    TOTAL,
    define,
    formula,
    only_if,
    with_legacy,
)

Binary: TypeAlias = Callable[[Value, Value], Value]

_BY_WIDTH = [DType.BOOL, DType.INT32, DType.INT64, DType.FLOAT32, DType.FLOAT64]
_LARGEST_UNROLLED_POWER = 8
_EQUAL_WITHIN = 1e-15  # To eager, floats that are closer than this are equal.


def promoted(x: Value, y: Value, by_rank: bool = True) -> tuple[Value, Value]:
    """Type promotion: the wider dtype wins, but a 0-d tensor yields to a larger one of its kind."""
    only_if(x.dtype in _BY_WIDTH and y.dtype in _BY_WIDTH)
    dtype = max(x.dtype, y.dtype, key=_BY_WIDTH.index)
    kinds = {(value.dtype.is_float, value.dtype.is_integer) for value in (x, y)}
    if by_rank and len(kinds) == 1 and (x.rank == 0) != (y.rank == 0):
        dtype = (y if x.rank == 0 else x).dtype
    return p.cast(x, dtype), p.cast(y, dtype)


def _python_kind(number: Any) -> type | None:
    """int or float, for the numbers that an operator hands to its kernel as a C double."""
    number = number.hint if isinstance(number, Scalar) else number
    if isinstance(number, float):
        return float
    is_int = isinstance(number, int | Polynomial | np.int16 | np.int32 | np.int64)
    return int if is_int and not isinstance(number, bool) else None


def _operands(x: Value, other: Any) -> tuple[Value, Value]:
    """The two sides of an operator as values. A number takes the tensor's dtype, or widens it."""
    if isinstance(other, Value):
        return x, other
    if isinstance(other, np.ndarray):
        only_if(other.dtype.name in _BY_WIDTH)
        return x, p.constant(other)
    kind = _python_kind(other)
    if kind is float:
        x = as_float(x)
    elif kind is int and x.dtype is DType.BOOL and not isinstance(other, np.integer):
        x = p.cast(x, DType.INT64)
    only_if(not isinstance(other, int | np.integer) or abs(int(other)) <= 2**53)
    return x, as_number(other, x.dtype)


def _add(x: Value, y: Value) -> Value:
    return x | y if x.dtype is DType.BOOL else x + y


def _multiply(x: Value, y: Value) -> Value:
    return x & y if x.dtype is DType.BOOL else x * y


def _divide(x: Value, y: Value) -> Value:
    return as_float(x) / as_float(y)


def _floor_divide(x: Value, y: Value) -> Value:
    if x.dtype.is_integer:
        return p.floor_divide(x, y)
    rest = p.remainder(x, y)
    # The remainder is infinite when the divisor is, and the signs differ.
    quotient = p.select(p.equal(p.absolute(rest), math.inf), -1, p.rint((x - rest) / y))
    quotient = p.select(p.equal(quotient, 0), x / y * 0, quotient)  # For the sign of zero.
    return p.select(p.equal(y, 0), x / y, quotient)


def _remainder(x: Value, y: Value) -> Value:
    """Python's remainder, except that a zero has the sign of the dividend."""
    rest = p.remainder(x, y)
    if not x.dtype.is_float:
        return rest
    return with_gradient_of(p.select(p.equal(rest, 0), x * 0, rest), rest)


def _equal(x: Value, y: Value) -> Value:
    is_same = p.equal(x, y)
    return is_same | (p.absolute(x - y) < _EQUAL_WITHIN) if x.dtype.is_float else is_same


def _logical(combine: Binary) -> Binary:
    return lambda x, y: combine(p.cast(x, DType.BOOL), p.cast(y, DType.BOOL))


def _ignoring_nan(pick: Binary) -> Binary:
    return lambda x, y: p.select(is_nan(x), y, p.select(is_nan(y), x, pick(x, y)))


def _binary(
    name: str, combine: Binary, method: str = "", reflected: str = "", **facts: Any
) -> None:
    def on_tensors(x: Value, y: Value) -> Value:
        return combine(*promoted(x, y, by_rank=combine is not _floor_divide))

    facts.setdefault("safety", SAFE | TOTAL)
    formula(name, **facts)(on_tensors)
    if method:
        formula(f"Tensor.{method}", **facts)(lambda x, y: on_tensors(*_operands(x, y)))
    if reflected:
        formula(f"Tensor.{reflected}", **facts)(lambda x, y: on_tensors(*_operands(x, y)[::-1]))


_DIVISION: dict[str, Any] = {"safety": SAFE, "safe_integer": 1}

_binary("add", _add, "__add__", "__radd__")
_binary("subtract", p.subtract, "__sub__", "__rsub__")
_binary("multiply", _multiply, factors=2)
_binary("divide", _divide, **_DIVISION, factors=2)
_binary("floor_divide", _floor_divide, "__floordiv__", "__rfloordiv__", **_DIVISION)
_binary("remainder", _remainder, "__mod__", "__rmod__", **_DIVISION)
_binary("elementwise_pow", p.power, reflected="__rpow__")
_binary("equal", _equal, "__eq__")
_binary("not_equal", lambda x, y: ~_equal(x, y), "__ne__")
_binary("less_than", operator.lt, "__lt__")
_binary("less_equal", operator.le, "__le__")
_binary("greater_than", operator.gt, "__gt__")
_binary("greater_equal", operator.ge, "__ge__")
_binary("maximum", p.maximum)
_binary("minimum", p.minimum)
_binary("fmax", _ignoring_nan(lambda x, y: p.select(x >= y, x, y)))
_binary("fmin", _ignoring_nan(lambda x, y: p.select(x <= y, x, y)))
_binary("logical_and", _logical(p.bit_and))
_binary("logical_or", _logical(p.bit_or))
_binary("logical_xor", _logical(p.bit_xor))
_binary("bitwise_and", p.bit_and)
_binary("bitwise_or", p.bit_or)
_binary("bitwise_xor", p.bit_xor)
_binary(
    "heaviside",
    lambda x, y: p.select(p.equal(x, 0), y, p.cast(x > 0, x.dtype)),
    safety=SAFE_IF_FITTING,
)

formula("bitwise_not", safety=INFALLIBLE)(lambda x: ~x)
formula("logical_not", safety=INFALLIBLE)(lambda x: ~p.cast(x, DType.BOOL))


@formula("Tensor.__mul__", "Tensor.__rmul__", safety=SAFE | TOTAL, factors=2)
def multiply(x: Value, other: Any) -> Value:
    product = _multiply(*promoted(*_operands(x, other)))
    # Eager's kernel for a number adds a bias of zero, which turns -0.0 into 0.0.
    return product + 0 if _python_kind(other) else product


@formula("Tensor.__truediv__", "Tensor.__div__", **_DIVISION, factors=2)
def divide(x: Value, other: Any) -> Value:
    if _python_kind(other):
        x = as_float(x)
        return x / as_number(other, x.dtype)
    return _divide(*promoted(*_operands(x, other)))


@formula("Tensor.__rtruediv__", "Tensor.__rdiv__", **_DIVISION)
def divide_into(x: Value, other: Any) -> Value:
    x, y = promoted(*_operands(as_float(x) if _python_kind(other) else x, other))
    return _divide(y, x)


@formula("Tensor.__pow__", safety=SAFE | TOTAL, factors=1)
def raise_to(x: Value, other: Any) -> Value:
    x, exponent = _operands(x, other)
    return power(x, other) if _python_kind(other) else p.power(*promoted(x, exponent))


@formula("pow", safety=INFALLIBLE, factors=1)
@formula("pow_", safety=INFALLIBLE)  # Eager does not keep its gradient on the tape.
def power(x: Value, y: Any) -> Value:
    if isinstance(y, Scalar | Value | Polynomial):
        return p.power(x, as_number(y, x.dtype))
    if y == 0:
        return instead_of(x, filled(x.shape, 1, x.dtype))
    if abs(y) <= _LARGEST_UNROLLED_POWER and y == int(y) and (y > 0 or y == -1):
        product = reduce(p.multiply, [x] * abs(int(y)))
        return product if y > 0 else 1 / (product + 0)
    if abs(y) == 0.5:
        root = p.select(p.equal(x, -math.inf), math.inf, p.sqrt(x + 0))
        return root if y > 0 else 1 / root
    return p.power(x, as_number(y, x.dtype))


@formula("scale", safety=INFALLIBLE)
def scale(x: Value, scale: Any, bias: Any, bias_after_scale: bool) -> Value:
    factor, offset = as_number(scale, x.dtype), as_number(bias, x.dtype)
    return x * factor + offset if as_constant(bias_after_scale) else (x + offset) * factor


@formula("increment", safety=SAFE_IF_FITTING)
def increment(x: Value, value: Any) -> Value:
    return x + p.cast(as_number(value, DType.FLOAT32), x.dtype)


@formula("add_n", safety=SAFE_IF_FITTING)
def add_n(inputs: list[Value]) -> Value:
    return reduce(p.add, inputs)


@formula("cast", safety=INFALLIBLE)
def cast(x: Value, dtype: Any) -> Value:
    return p.cast(x, as_dtype(dtype))


@formula("where", safety=SAFE_IF_FITTING | TOTAL)
def where(condition: Value, x: Value, y: Value) -> Value:
    return p.select(condition, *promoted(x, y))


@formula("masked_fill", safety=SAFE_IF_FITTING)
def masked_fill(x: Value, mask: Value, value: Value) -> Value:
    return p.select(mask, value, x)


@formula("clip", safety=SAFE)
def clip(x: Value, min: Any, max: Any) -> Value:
    low, high = as_number(min, x.dtype), as_number(max, x.dtype)
    p.check(~(high < low), "the bounds of `clip` are out of order")
    return clipped(x, low, high)


@formula("lerp", safety=SAFE_IF_FITTING)
def lerp(x: Value, y: Value, weight: Value) -> Value:
    return x + p.detach(weight) * (y - x)


@formula("isclose", safety=SAFE_IF_FITTING)
def isclose(
    x: Value, y: Value, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Value:
    only_if(x.dtype.is_float)
    a, b = p.cast(x, DType.FLOAT64), p.cast(y, DType.FLOAT64)
    bound = as_number(atol, a.dtype) + as_number(rtol, a.dtype) * p.absolute(b)
    is_close = p.equal(a, b) | (p.absolute(a - b) <= bound)
    return is_close | (is_nan(x) & is_nan(y)) if as_constant(equal_nan) else is_close


@formula("overwritten", safety=SAFE_IF_FITTING)
def overwritten(old: Value, new: Value) -> Value:
    return with_gradient_of(new, old) if old.dtype.is_float else new


define("complex", "copysign", "nextafter", "equal_all", safety=SAFE | TOTAL)
define("bitwise_left_shift", "bitwise_right_shift", safety=SAFE | TOTAL)
define("atan2", safety=TOTAL)
define(*with_legacy("trunc_divide", "fused_elementwise_div"), "div_scale", safe_integer=1)
define(*(f"legacy.elementwise_{op}" for op in ("div", "floordiv", "mod")), safe_integer=1)
define("divide_grad", "remainder_grad", safe_integer=1)
