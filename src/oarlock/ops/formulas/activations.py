"""Activations. Each takes the side of a kink that gives eager's gradient there."""

import math
from typing import Any

from oarlock.graph import DType, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_axis, as_constant, as_number, as_setting, channel_axis
from oarlock.ops.formulas.idioms import (
    along,
    clamp,
    is_nan,
    keeping_zero,
    log1p,
    narrow,
    positions,
    with_gradient_of,
)
from oarlock.ops.registry import (
    INFALLIBLE,
    SAFE,
    SAFE_IF_FITTING,
    TOTAL,
    Arguments,
    Declined,
    formula,
    only_if,
)

LOWEST_LOGIT = -64
"""On CPU, the kernels of the softmax family clip `x - max(x)` here."""

_SOFTMAX_LANES = 8


@formula("relu", safety=INFALLIBLE)
@formula("legacy.relu", safety=SAFE)
def relu(x: Value) -> Value:
    return p.select(x > 0, x, 0)


@formula("relu6", safety=INFALLIBLE)
def relu6(x: Value) -> Value:
    return keeping_zero(clamp(x, 0, 6), x)


@formula("leaky_relu", safety=INFALLIBLE)
def leaky_relu(x: Value, negative_slope: Any) -> Value:
    slope = as_number(negative_slope, x.dtype)
    stays = p.equal(slope, 0) & p.equal(x, -math.inf)  # Eager passes over the product's NaN.
    return p.select((x < 0) & ~stays, x * slope, x)


@formula("prelu", safety=SAFE_IF_FITTING)
def prelu(x: Value, alpha: Value, data_format: str, mode: str) -> Value:
    only_if(mode in ("all", "channel"))
    axis = channel_axis(x, data_format)
    slope = p.reshape(alpha, ()) if mode == "all" else along(alpha, axis, x.rank)
    return p.select(x > 0, x, x * slope)


def _is_training(args: Arguments) -> bool:
    return args["is_test"] is not True


@formula("rrelu", safety=SAFE_IF_FITTING, draws=_is_training)
def rrelu(x: Value, lower: Any, upper: Any, is_test: bool) -> Value:
    only_if(is_test is True)
    return p.select(x < 0, x * ((as_setting(lower, x.dtype) + as_setting(upper, x.dtype)) / 2), x)


@formula("thresholded_relu", safety=INFALLIBLE)
def thresholded_relu(x: Value, threshold: Any, value: Any) -> Value:
    is_above = p.cast(x > as_setting(threshold, x.dtype), x.dtype)
    return is_above * x + (1 - is_above) * as_setting(value, x.dtype)


def _exponential_below_zero(x: Value, height: Value, width: Value | float = 1) -> Value:
    return p.select(x > 0, x, height * (p.exp(p.select(x > 0, 0, x) / width) - 1))


@formula("elu", safety=INFALLIBLE)
def elu(x: Value, alpha: Any) -> Value:
    return keeping_zero(_exponential_below_zero(x, as_setting(alpha, x.dtype)), x)


@formula("celu", safety=INFALLIBLE)
def celu(x: Value, alpha: Any) -> Value:
    height = as_setting(alpha, x.dtype)
    return keeping_zero(_exponential_below_zero(x, height, height), x)


@formula("selu", safety=INFALLIBLE)
def selu(x: Value, scale: Any, alpha: Any) -> Value:
    return as_setting(scale, x.dtype) * _exponential_below_zero(x, as_setting(alpha, x.dtype))


def _gelu_arguments(x: Any, approximate: Any = False, name: Any = None) -> tuple[Any, ...]:
    return x, approximate in (True, "tanh")


@formula("gelu", safety=INFALLIBLE, public_form=_gelu_arguments)
def gelu(x: Value, approximate: Any = False) -> Value:
    if as_constant(approximate) in (True, "tanh"):
        return 0.5 * x * (1 + p.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + p.erf(x * math.sqrt(0.5)))


@formula("silu", "swish", safety=INFALLIBLE)
def silu(x: Value) -> Value:
    return x * p.sigmoid(x)


@formula("swiglu", safety=SAFE_IF_FITTING)
def swiglu(x: Value, y: Value | None) -> Value:
    if y is None:
        half = x.shape[-1] // 2
        x, y = (narrow(x, x.rank - 1, start, half) for start in (0, half))
    return silu(x) * y


@formula("softplus", safety=INFALLIBLE)
def softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    sharpness = as_number(beta, x.dtype)
    is_linear = x * sharpness > as_number(threshold, x.dtype)
    return p.select(is_linear, x, log1p(p.exp(p.select(is_linear, 0, x * sharpness))) / sharpness)


@formula("mish", safety=INFALLIBLE)
def mish(x: Value, threshold: Any) -> Value:
    return x * p.tanh(softplus(x, 1, threshold))


@formula("logsigmoid", safety=INFALLIBLE)
def logsigmoid(x: Value) -> Value:
    shift = p.detach(p.maximum(-x, 0))
    return -shift - p.log(p.exp(-shift) + p.exp(-x - shift))


@formula("softsign", safety=INFALLIBLE)
def softsign(x: Value) -> Value:
    return x / (1 + p.absolute(x))


@formula("tanh_shrink", safety=INFALLIBLE)
def tanh_shrink(x: Value) -> Value:
    return x - p.tanh(x)


@formula("hardtanh", safety=INFALLIBLE)
def hardtanh(x: Value, t_min: Any, t_max: Any) -> Value:
    low, high = as_setting(t_min, x.dtype), as_setting(t_max, x.dtype)
    return clamp(x, p.minimum(low, high), high)


@formula("hardsigmoid", safety=INFALLIBLE)
def hardsigmoid(x: Value, slope: Any, offset: Any) -> Value:
    return clamp(x * as_setting(slope, x.dtype) + as_setting(offset, x.dtype), 0, 1)


@formula("hardswish", safety=INFALLIBLE)
def hardswish(x: Value) -> Value:
    return clamp(x + 3, 0, 6) * x * (1 / 6)


@formula("hardshrink", safety=INFALLIBLE)
def hardshrink(x: Value, threshold: Any) -> Value:
    return x * p.cast(p.absolute(x) >= as_setting(threshold, x.dtype), x.dtype)


@formula("softshrink", safety=INFALLIBLE)
def softshrink(x: Value, threshold: Any) -> Value:
    width = as_setting(threshold, x.dtype)
    above, below = p.cast(x > width, x.dtype), p.cast(x < -width, x.dtype)
    return above * (x - width) + below * (x + width)


def mask_factors(mask: Value, x: Value) -> Value:
    """One for each element of `x` that the bits of the mask keep, and zero for the others."""
    return p.cast(p.reshape(p.unpack_bits(mask, sizes.product(x.shape)), x.shape), x.dtype)


def upscaled(x: Value, rate: Any) -> Value:
    """`x` divided by the share of the elements that dropout keeps, unless it keeps none."""
    share = p.cast(1 - as_number(rate, DType.FLOAT32), x.dtype)
    return x / p.select(share > 0, share, 1)


@formula("dropout", safety=SAFE, draws=_is_training, dropout_rate="p")
def dropout(
    x: Value,
    seed_tensor: Any,
    rate: Any,
    is_test: bool,
    mode: str,
    seed: Any,
    fix_seed: Any,
    *,
    mask: Value | None = None,
) -> Value:
    upscales = mode == "upscale_in_train"
    if is_test is True:
        return x if upscales else x * p.cast(1 - as_number(rate, DType.FLOAT32), x.dtype)
    if mask is None or seed_tensor is not None or fix_seed is not False:
        raise Declined
    kept = p.drop(x, mask_factors(mask, x))
    return upscaled(kept, rate) if upscales else kept


def shifted_logits(x: Value, axis: int) -> Value:
    return x - p.detach(p.reduce_max(x, [axis]))


def clipped_logits(shifted: Value) -> Value:
    return p.select(shifted < LOWEST_LOGIT, LOWEST_LOGIT, shifted)


def _clipped_in_lanes(x: Value, axis: int) -> Value:
    """Shifted logits, clipped as by eager's vector kernel: in whole vectors, NaN counts as low.

    So a row that is masked throughout gives equal weights, if its length is a multiple of eight.
    """
    length = x.shape[axis]
    if sizes.at_least(length, 1).decided():
        starts_with_nan = is_nan(narrow(x, axis, 0, 1))
    else:  # A size from data, so there may be no first element.
        starts_with_nan = p.reduce_max(is_nan(x) & (positions(x.shape, axis) < 1), [axis])
    largest = p.reduce_max(p.select(is_nan(x), -math.inf, x), [axis])
    shifted = x - p.detach(p.select(starts_with_nan, math.nan, largest))
    is_kept = shifted >= LOWEST_LOGIT
    if length % _SOFTMAX_LANES != 0:
        is_in_tail = positions(x.shape, axis) >= length - length % _SOFTMAX_LANES
        is_kept = is_kept | (is_nan(shifted) & is_in_tail)
    # A NaN that is clipped has an ordinary weight, so its gradient counts.
    carrier = p.select(shifted < LOWEST_LOGIT, 0, shifted)
    return with_gradient_of(p.select(is_kept, shifted, LOWEST_LOGIT), carrier)


@formula("softmax", safety=SAFE | TOTAL)
def softmax(x: Value, axis: Any) -> Value:
    axis = as_axis(axis, x.rank)
    only_if(x.rank > 0 and x.shape[axis] != 0)
    is_vectorised = x.dtype is DType.FLOAT32 and sizes.product(x.shape[axis + 1 :]) == 1
    is_short = sizes.at_least(x.shape[axis], _SOFTMAX_LANES).decided() is False
    if is_vectorised and not is_short:
        weights = p.exp(_clipped_in_lanes(x, axis))
    else:
        weights = p.exp(clipped_logits(shifted_logits(x, axis)))
    total = p.reduce_sum(weights, [axis])
    # In a row that is clipped throughout, the slope of `1 / total` would overflow.
    scale = p.detach(1 / total)
    return weights * with_gradient_of(scale, scale / (total * scale))


# Eager's time grows with the square of the axis, which is hours at the sizes that saving makes up.
@formula("log_softmax", safety=SAFE | TOTAL, stand_in="softmax")
def log_softmax(x: Value, axis: Any) -> Value:
    axis = as_axis(axis, x.rank)
    only_if(x.rank > 0)
    shifted = shifted_logits(x, axis)
    clipped = clipped_logits(shifted)
    # Eager's gradient takes no notice of the clipping.
    return with_gradient_of(clipped, shifted) - p.log(p.reduce_sum(p.exp(clipped), [axis]))
