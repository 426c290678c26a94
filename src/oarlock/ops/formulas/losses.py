"""The losses that have kernels of their own. Paddle composes the others from simpler ops."""

from collections.abc import Callable
from typing import Any

from oarlock.graph import DType, Shape, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.activations import clipped_logits, logsigmoid, shifted_logits
from oarlock.ops.formulas.arguments import as_axis, as_number, as_setting
from oarlock.ops.formulas.idioms import (
    check_all,
    drop_axes,
    insert_axis,
    positions,
    replaced,
    with_gradient_of,
    zero_if_none,
)
from oarlock.ops.registry import (
    SAFE_IF_FITTING,
    Arguments,
    define,
    formula,
    on_every_axis,
    only_if,
    shape_rule,
    with_legacy,
)


def _at_labels(x: Value, labels: Value, axis: int, ignore_index: Any) -> tuple[Value, Value]:
    """The element that each label picks along `axis`, and whether the label is ignored."""
    labels = p.cast(p.reshape(labels, replaced(x.shape, axis, 1)), DType.INT64)
    is_ignored = p.equal(labels, as_number(ignore_index, DType.INT64))
    places = [positions(labels.shape, other) for other in range(x.rank)]
    places[axis] = p.select(is_ignored, 0, labels)
    return p.gather(x, places), is_ignored


def _total(x: Value) -> Value:
    return p.reshape(p.reduce_sum(x, range(x.rank)), ())


@formula("cross_entropy_with_softmax", safety=SAFE_IF_FITTING)
def cross_entropy_with_softmax(
    x: Value,
    label: Value,
    soft_label: bool,
    use_softmax: bool,
    _: Any,
    ignore_index: Any,
    axis: Any,
) -> tuple[Value, Value]:
    axis = as_axis(axis, x.rank)
    only_if(use_softmax and x.rank > 0)
    shifted = shifted_logits(x, axis)
    weights = p.exp(clipped_logits(shifted))
    total = p.reduce_sum(weights, [axis])

    def clipped(logits: Value) -> Value:
        # Eager's gradient takes no notice of the clipping.
        return with_gradient_of(clipped_logits(logits), logits)

    softmax, log_total = p.detach(weights / total), p.log(total)
    if soft_label:  # Eager's gradient is `softmax - label`, even if the labels do not add up to 1.
        log_total = zero_if_none(x.shape[axis], log_total)
        fixed = p.detach(log_total)
        loss = p.reduce_sum(p.detach(label) * (fixed - clipped(shifted)), [axis])
        return softmax, loss + (log_total - fixed)
    picked, is_ignored = _at_labels(x, label, axis, ignore_index)
    loss = log_total - clipped(picked - p.detach(p.reduce_max(x, [axis])))
    return softmax, p.select(is_ignored, 0, loss)


@formula("nll_loss", safety=SAFE_IF_FITTING)
def nll_loss(
    x: Value, label: Value, weight: Value | None, ignore_index: Any, reduction: str
) -> tuple[Value, Value]:
    picked, is_ignored = _at_labels(x, label, 1, ignore_index)
    weights = p.cast(~is_ignored, x.dtype)
    if weight is not None:
        classes = p.select(is_ignored, 0, insert_axis(p.cast(label, DType.INT64), 1))
        weights = weights * p.gather(p.detach(weight), [classes])
    losses = p.select(is_ignored, 0, -picked * weights)
    if reduction == "none":
        return drop_axes(losses, [1]), p.constant(0, x.dtype)
    count = _total(weights)
    divisor = p.select(p.equal(count, 0), 1, count) if reduction == "mean" else 1
    return _total(losses) / divisor, count


@formula("bce_loss", safety=SAFE_IF_FITTING)
def bce_loss(x: Value, label: Value) -> Value:
    check_all((x >= 0) & (x <= 1), "an input of `bce_loss` is not between 0 and 1")
    label, fixed = p.detach(label), p.detach(x)
    loss = (label - 1) * p.maximum(p.log(1 - fixed), -100) - label * p.maximum(p.log(fixed), -100)
    # Eager bounds the logarithms in the loss, and the denominator in the gradient.
    is_ordinary = x * (1 - x) > 1e-12
    safe = p.select(is_ordinary, x, 0.5)
    smooth = (label - 1) * p.log(1 - safe) - label * p.log(safe)
    return with_gradient_of(loss, p.select(is_ordinary, smooth, x * ((fixed - label) * 1e12)))


@formula("sigmoid_cross_entropy_with_logits", safety=SAFE_IF_FITTING)
def sigmoid_cross_entropy_with_logits(
    x: Value, label: Value, pos_weight: Value | None, normalize: bool, ignore_index: Any
) -> Value:
    only_if(not normalize)
    label = p.detach(label)
    if pos_weight is not None:
        loss = (1 - label) * x - p.detach(pos_weight) * logsigmoid(x)
    else:  # At zero, eager's gradient takes one term from each side of the kink.
        loss = p.select(x > 0, x, 0) - x * label + p.log(1 + p.exp(p.select(x >= 0, -x, x)))
    return p.select(
        p.equal(p.cast(label, DType.INT32), as_number(ignore_index, DType.INT32)), 0, loss
    )


@formula("huber_loss", safety=SAFE_IF_FITTING)
def huber_loss(x: Value, label: Value, delta: Any) -> Value:
    width, error = as_setting(delta, x.dtype), label - x
    size = p.absolute(error)
    is_near = size <= width
    near = p.select(is_near, error, 0)
    return p.select(is_near, 0.5 * near * near, width * (size - 0.5 * width))


@formula("kldiv_loss", safety=SAFE_IF_FITTING)
def kldiv_loss(x: Value, label: Value, reduction: str, log_target: bool) -> Value:
    only_if(reduction == "none")
    label = p.detach(label)
    if log_target:
        return p.exp(label) * (label - x)
    return p.select(label <= 0, 0, label * (p.log(p.select(label <= 0, 1, label)) - x))


@formula("log_loss", safety=SAFE_IF_FITTING)
def log_loss(x: Value, label: Value, epsilon: Any) -> Value:
    margin, label = as_setting(epsilon, x.dtype), p.detach(label)
    return -(label * p.log(x + margin)) - (1 - label) * p.log(1 - x + margin)


@formula("label_smooth", safety=SAFE_IF_FITTING)
def label_smooth(label: Value, prior_dist: Value | None, epsilon: Any) -> Value:
    only_if(prior_dist is None)
    share = as_number(epsilon, DType.FLOAT32)
    return p.cast(1 - share, label.dtype) * label + p.cast(share / label.shape[-1], label.dtype)


def _needing(name: str, *lengths: str) -> Callable[[Arguments], str | None]:
    reason = f"`{name}` is given no lengths"
    return lambda args: reason if any(args[key] is None for key in lengths) else None


@shape_rule("warpctc", refusal=_needing("warpctc", "logits_length", "labels_length"))
def ctc_shape(logits: Value, *_: Any) -> list[Shape]:
    return [(logits.shape[1], 1)]


# These read the last step of each sequence, so a length must not be 0.
define(*with_legacy("warpctc", "warprnnt", "edit_distance"), safe_integer=1)
define(*with_legacy("viterbi_decode"), safe_integer=1, sized_by_data=on_every_axis)
define("edit_distance", refusal=_needing("edit_distance", "hypslength", "refslength"))

define("hsigmoid_loss", public_form=lambda *args: args[:8])  # Paddle passes one flag too many.
