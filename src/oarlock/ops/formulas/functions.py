"""Mathematical functions of one tensor."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from oarlock.graph import DType, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_number, as_setting
from oarlock.ops.formulas.idioms import (
    as_float,
    clipped,
    expm1,
    filled,
    is_finite,
    is_nan,
    keeping_zero,
    log1p,
    with_gradient_of,
)
from oarlock.ops.registry import INFALLIBLE, define, formula, only_if

Unary: TypeAlias = Callable[[Value], Value]


def _real(name: str, function: Unary) -> None:
    formula(name, safety=INFALLIBLE)(lambda x: function(as_float(x)))


def _rounding(name: str, function: Unary) -> None:
    formula(name, safety=INFALLIBLE)(lambda x: function(x) if x.dtype.is_float else x)


def _flat(x: Value, value: Value) -> Value:
    """`value`, with eager's gradient for a step function: a product with zero, which may be NaN."""
    return with_gradient_of(value, x * 0) if x.dtype.is_float else value


def _sinh(x: Value) -> Value:
    # The product of the half angles overflows no sooner than the result does.
    half = x * 0.5
    return (expm1(half) - expm1(-half)) * (0.5 * (p.exp(half) + p.exp(-half)))


def _cosh(x: Value) -> Value:
    up, down = p.exp(x * 0.5), p.exp(x * -0.5)
    return up * 0.5 * up + down * 0.5 * down


_real("exp", p.exp)
_real("expm1", expm1)
_real("log", p.log)
_real("log1p", lambda x: keeping_zero(log1p(x), x))
_real("log2", lambda x: _logarithm(x, 2))
_real("log10", lambda x: _logarithm(x, 10))
_real("sqrt", p.sqrt)
_real("rsqrt", lambda x: 1 / p.sqrt(x))
_real("reciprocal", lambda x: 1 / x)
_real("sin", p.sin)
_real("cos", p.cos)
_real("tan", lambda x: p.sin(x) / p.cos(x))
_real("sinh", _sinh)
_real("cosh", _cosh)
_real("tanh", p.tanh)
_real("atanh", lambda x: keeping_zero(0.5 * (log1p(x) - log1p(-x)), x))
_real("erf", p.erf)
_real("sigmoid", p.sigmoid)

_rounding("floor", lambda x: _flat(x, p.floor(x)))
_rounding("ceil", lambda x: _flat(x, -p.floor(-x)))
_rounding("trunc", lambda x: p.select(x < 0, -p.floor(-x), p.floor(x)))
_rounding("rint", p.rint)

formula("abs", safety=INFALLIBLE)(lambda x: p.absolute(x))
formula("square", safety=INFALLIBLE)(lambda x: x * x)
formula("isnan", safety=INFALLIBLE)(is_nan)
formula("isfinite", safety=INFALLIBLE)(is_finite)


def _logarithm(x: Value, base: int) -> Value:
    """A logarithm that is exact at powers of the base, as `floor(log2(x))` often picks a level."""
    only_if(x.dtype is DType.FLOAT32)
    return p.cast(p.log(p.cast(x, DType.FLOAT64)) * (1 / math.log(base)), x.dtype)


@formula("isinf", safety=INFALLIBLE)
def isinf(x: Value) -> Value:
    return p.equal(p.absolute(x), math.inf) if x.dtype.is_float else filled(x.shape, 0, DType.BOOL)


@formula("sign", safety=INFALLIBLE)
def sign(x: Value) -> Value:
    unit = p.cast(x > 0, x.dtype) - p.cast(x < 0, x.dtype)
    return _flat(x, p.select(is_nan(x), x, unit))


@formula("round", safety=INFALLIBLE)
def round_(x: Value, decimals: Any = 0) -> Value:
    only_if(as_constant(decimals) == 0)
    return _flat(x, p.rint(x)) if x.dtype.is_float else x


@formula("stanh", safety=INFALLIBLE)
def stanh(x: Value, scale_a: Any, scale_b: Any) -> Value:
    return as_setting(scale_b, x.dtype) * p.tanh(as_setting(scale_a, x.dtype) * x)


@formula("logit", safety=INFALLIBLE)
def logit(x: Value, eps: Any) -> Value:
    if eps := as_constant(eps):
        only_if(eps <= 0.5)
        low, high = as_number(eps, x.dtype), as_number(1 - eps, x.dtype)
        x = clipped(x, low, high)
    return p.log(x / (1 - x))


define("acos", "acosh", "asin", "asinh", "atan", "angle", "conj", "real", "imag", safety=INFALLIBLE)
define("digamma", "lgamma", "gammaln", "erfinv", "i0", "i0e", "i1", "i1e", safety=INFALLIBLE)
