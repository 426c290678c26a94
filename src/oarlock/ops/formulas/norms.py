"""Normalisation layers. Variances take two passes, so they stay accurate far from zero."""

from collections.abc import Sequence
from typing import Any

from oarlock.graph import Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_setting, at_least, channel_axis, static
from oarlock.ops.formulas.idioms import along, average, flat, replaced
from oarlock.ops.registry import SAFE_IF_FITTING, Arguments, formula, only_if


def _inverse_deviation(variance: Value, epsilon: Any) -> Value:
    return 1 / p.sqrt(variance + as_setting(epsilon, variance.dtype))


def _standardised(x: Value, axes: Sequence[int], epsilon: Any) -> tuple[Value, Value, Value]:
    mean = average(x, axes)
    centred = x - mean
    variance = average(centred * centred, axes)
    return centred * _inverse_deviation(variance, epsilon), mean, variance


def _per_channel(x: Value, axis: int, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else x * along(scale, axis, x.rank)
    return x if bias is None else x + along(bias, axis, x.rank)


@formula("layer_norm", safety=SAFE_IF_FITTING)
def layer_norm(
    x: Value, scale: Value | None, bias: Value | None, epsilon: Any, begin: Any
) -> Value:
    begin = as_constant(begin)
    only_if(0 <= begin < x.rank)
    y, _, _ = _standardised(x, range(begin, x.rank), epsilon)
    y = y if scale is None else y * p.reshape(scale, x.shape[begin:])
    return y if bias is None else y + p.reshape(bias, x.shape[begin:])


@formula(
    "instance_norm", safety=SAFE_IF_FITTING, learn_together=("scale", "bias"), tapes_first=True
)
def instance_norm(x: Value, scale: Value | None, bias: Value | None, epsilon: Any) -> Value:
    only_if(x.rank > 2)
    return _per_channel(_standardised(x, range(2, x.rank), epsilon)[0], 1, scale, bias)


@formula("group_norm", safety=SAFE_IF_FITTING)
def group_norm(
    x: Value, scale: Value | None, bias: Value | None, epsilon: Any, groups: int, layout: str
) -> Value:
    axis = channel_axis(x, layout)
    grouped = p.reshape(x, replaced(x.shape, axis, static(groups), x.shape[axis] // groups))
    y, _, _ = _standardised(grouped, [i for i in range(1, grouped.rank) if i != axis], epsilon)
    return _per_channel(p.reshape(y, x.shape), axis, scale, bias)


def _updated_statistics(args: Arguments) -> tuple[Any, ...]:
    is_fixed = args["use_global_stats"] or (args["is_test"] and not args["trainable_statistics"])
    return () if is_fixed else (args["mean"], args["variance"])


@formula(
    "batch_norm",
    safety=SAFE_IF_FITTING,
    state=("mean", "variance"),
    writes=_updated_statistics,
    is_versioned=False,
    scratch=slice(1, None),
    learn_together=("scale", "bias"),
)
def batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    is_test: bool,
    momentum: Any,
    epsilon: Any,
    layout: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Value | tuple[Value, Value, Value]:
    axis = channel_axis(x, layout)
    if use_global_stats or (is_test and not trainable_statistics):
        factor = _inverse_deviation(p.detach(variance), epsilon)
        factor = factor if scale is None else factor * scale
        offset = -(p.detach(mean) * factor)
        return _per_channel(x, axis, factor, offset if bias is None else bias + offset)
    others = [other for other in range(x.rank) if other != axis]
    # Eager passes a batch of one element per channel through unchanged.
    only_if(at_least(sizes.product(x.shape[other] for other in others), 2))
    y, batch_mean, batch_variance = _standardised(x, others, epsilon)
    kept = as_setting(momentum, x.dtype)
    mean = mean * kept + flat(batch_mean) * (1 - kept)
    variance = variance * kept + flat(batch_variance) * (1 - kept)
    return _per_channel(y, axis, scale, bias), p.detach(mean), p.detach(variance)
