"""The kernels that are known to be safe on any operands, and those that never raise for elements.

Paddle's other kernels may trust their sizes or indices, and kill the process if those are wrong.
A name also stands for its form in place.
"""

from collections.abc import Sequence
from typing import Any

from oarlock.graph import Shape
from oarlock.host.kernels import PaddleOp


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _operators(text: str) -> frozenset[str]:
    return frozenset(f"Tensor.__{name}__" for name in text.split())


_UNARY = _names(
    """abs acos acosh angle asin asinh assign atan atanh bitwise_not cast ceil celu conj cos cosh
    digamma elu erf erfinv exp expm1 floor full_like gammaln gelu hardshrink hardsigmoid hardswish
    hardtanh i0 i0e i1 i1e imag isfinite isinf isnan leaky_relu lgamma log log10 log1p log2
    logical_not logit logsigmoid mish ones_like pow real reciprocal relu relu6 rint round rsqrt
    scale selu sigmoid sign silu sin sinh softplus softshrink softsign sqrt square stanh swish tan
    tanh tanh_shrink thresholded_relu trunc zeros_like empty_like fill numel shape shape64
    Tensor.clone Tensor.contiguous"""
)
"""Neither the elements nor the sizes of their operand make them raise."""

_SAFE_AND_TOTAL = (
    _UNARY
    | _operators("add radd sub rsub mul rmul pow rpow eq ne lt le gt ge matmul")
    | _names(
        """add subtract multiply maximum minimum fmax fmin elementwise_pow complex copysign
        nextafter equal not_equal less_than less_equal greater_than greater_equal equal_all
        logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
        bitwise_left_shift bitwise_right_shift
        full zeros ones empty eye tril triu tril_indices triu_indices
        reshape squeeze unsqueeze transpose expand tile stack split split_with_num flip roll
        as_complex as_real
        sum mean prod max min amax amin all any argmax argmin logsumexp cumsum cumprod cummax cummin
        logcumsumexp softmax log_softmax argsort topk median nanmedian mode
        nonzero matmul linear det slogdet"""
    )
)

_TOTAL = _SAFE_AND_TOTAL | _names(
    """where flatten concat unbind atan2 unique unique_consecutive fft_c2c fft_c2r fft_r2c
    conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose pool2d pool3d"""
)
"""Whether they raise does not depend on the elements of their operands."""

_SAFE = (
    _SAFE_AND_TOTAL
    | _operators("div rdiv truediv rtruediv floordiv rfloordiv mod rmod")
    | _names(
        """divide floor_divide remainder clip cholesky inverse dropout
        uniform gaussian randint randperm bernoulli uniform_inplace gaussian_inplace exponential
        truncated_gaussian_random multinomial gumbel_softmax poisson
        dist maxout view_dtype legacy.relu solve qr svd eigh matrix_power"""
    )
)


_SAFE_IF_FITTING = _names(
    """rrelu prelu swiglu where masked_fill lerp heaviside isclose allclose add_n increment
    assign_out arange linspace one_hot mean_all squared_l2_norm p_norm frobenius_norm
    Tensor._getitem_dygraph Tensor._setitem_dygraph Tensor.copy_ overwritten
    index_put slice strided_slice set_value_with_tensor masked_select sequence_mask
    embedding gather index_select gather_nd index_sample take_along_axis
    scatter scatter_nd_add put_along_axis index_add kthvalue searchsorted
    cross_entropy_with_softmax sigmoid_cross_entropy_with_logits label_smooth
    nll_loss huber_loss kldiv_loss bce_loss log_loss
    flatten view_shape concat unbind unstack expand_as broadcast_tensors meshgrid pad pad3d
    repeat_interleave repeat_interleave_with_tensor_index full_with_tensor
    temporal_shift pixel_shuffle pixel_unshuffle channel_shuffle unfold fold
    diagonal trace diag diag_embed kron cross bilinear bmm mv dot addmm baddbmm einsum
    layer_norm instance_norm group_norm batch_norm rnn
    conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose depthwise_conv2d_transpose
    pool2d pool3d max_pool2d_with_index max_pool3d_with_index grid_sample affine_grid
    nearest_interp linear_interp bilinear_interp bicubic_interp trilinear_interp
    sgd momentum adam adamw merged_momentum merged_adam clip_by_norm"""
)


_UPDATES = _names("rmsprop adagrad adadelta adamax lamb nadam radam")
"""They go through a parameter and its state element by element."""


def _is_among(kernel: PaddleOp, names: frozenset[str]) -> bool:
    return kernel.name in names or kernel.name.removesuffix("_") in names


def is_safe_if_fitting(kernel: PaddleOp) -> bool:
    """Whether it is safe on operands that are not empty, and that its formula accepts."""
    return _is_among(kernel, _SAFE_IF_FITTING)


def without_dropout(kernel: PaddleOp, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The formula of an RNN drops only by a mask that is drawn later. Sizes fit alike without."""
    return (*args[:5], 0.0, *args[6:]) if kernel.name == "rnn" else args


def is_safe(kernel: PaddleOp, shapes: Sequence[Shape]) -> bool:
    """Whether it at worst raises, for operands of these shapes with any elements."""
    if _is_among(kernel, _UPDATES):
        first = shapes[0]
        return 0 not in first and shapes[1] == first and {*shapes} <= {first, (1,), ()}
    if kernel.name == "accuracy" and len(shapes) == 3:
        scores, ranks, labels = shapes
        return len(ranks) == 2 and 0 not in ranks and (scores, labels) == (ranks, (ranks[0], 1))
    return _is_among(kernel, _SAFE)


def never_raises(kernel: PaddleOp, sizes_vary: bool) -> bool:
    """Whether it accepts every call that has the types of one that it accepted."""
    return _is_among(kernel, _UNARY if sizes_vary else _TOTAL)
