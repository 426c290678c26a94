"""Expands 3x3 convolutions to Winograd's form: `n * n` results from `(n + 2) ** 2` products.

That form mixes the pixels of a tile, so a result's error follows the largest of them. A direct
sum's follows the result's own window. So each convolution becomes a branch: it compares the
magnitudes of its operands, and sums directly unless Winograd's form is about as accurate.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from oarlock.codegen.cpu.expand.convolution import by_products
from oarlock.codegen.cpu.expand.convolve_3x3 import (
    convolve_3x3,
    filter_gradient,
    opposite_padding,
    winograd_matrices,
)
from oarlock.graph import Block, DType, Graph, Node, Op, Shape, Value, current_builder, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.idioms import all_true, swap_last_axes
from oarlock.ops.formulas.sliding import crop_image, pad_image, tap_axes
from oarlock.ops.primitives.images import Ints, Matrix
from oarlock.schedule.target import Target
from oarlock.transforms.rewriting import Rewriter

_MOST_UNEVEN = 512
"""The most energy around a window, as a multiple of its own. In an even image that is 9."""

_MOST_ENERGY = 1e60  # Beyond it a transform could overflow where a direct sum does not.
_LEAST_GAIN = 2.0**-20  # So that the limit above holds for a channel with tiny weights too.

_MOST_WHOLE_WEIGHTS = 7
"""More, zeros included, mean masked or hand-made filters, which may ignore most of a window."""

_NOISE = {2: 2.0, 4: 0.5}
"""By the side of a tile, the rounding in a filter's gradient, in epsilons of its products' sum."""


def expand_winograd(graph: Graph, target: Target) -> Graph:
    if not any(node.op in (convolve_3x3, filter_gradient) for node in graph.body.walk()):
        return graph
    return _WinogradExpansion(graph, target.thresholds.weight_cost).run()


class _WinogradExpansion(Rewriter):
    def __init__(self, source: Graph, weight_cost: int) -> None:
        super().__init__(source)
        self.forms: dict[Op, Callable[..., Value]] = {
            convolve_3x3: _convolution,
            filter_gradient: partial(_filter_gradient, weight_cost=weight_cost),
        }

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.op not in self.forms:
            return self.copy(node)
        return [self.forms[node.op](*self.mapped(node.inputs), **node.attrs)]


def _convolution(
    image: Value, weight: Value, transformed: Value, before: Ints, counts: Shape, is_flipped: bool
) -> Value:
    span = sizes.hint(transformed.shape[0])
    side, (for_image, _, for_products) = span - 2, winograd_matrices(span - 2)
    filters = weight
    if is_flipped:  # Turning the tiles round in their place lets both directions share filters.
        for_image, for_products = tuple(row[::-1] for row in for_image), for_products[::-1]
        transformed, filters = swap_last_axes(transformed), p.transpose(weight, [1, 0, 2, 3])
        filters = p.strided_slice(filters, (0, 0, 2, 2), (1, 1, -1, -1), filters.shape)
    tiles = tuple((count + side - 1) // side for count in counts)
    padded = pad_image(image, before, [count * side + 2 for count in tiles])
    shape = (image.shape[0], *(count * side for count in tiles), filters.shape[0])

    def in_tiles() -> Value:
        products = p.matmul(_transformed(padded, for_image, tiles, side), transformed)
        products = p.reshape(products, (span, span, shape[0], *tiles, shape[-1]))
        return p.reshape(p.winograd_transform(products, for_products, (0, 1), (2, 4)), shape)

    def directly() -> Value:
        sums = by_products(_windows(padded, shape[1:3]), filters, tap_axes(image), 1)
        return p.reshape(sums, shape)

    gains, is_dense = _survey(weight, is_flipped)
    is_safe = is_dense & _is_even(_energy(image, gains), before, counts, side)
    return crop_image(_either(is_safe, in_tiles, directly), (0, 0), counts)


def _survey(weight: Value, is_flipped: bool) -> tuple[Value, Value]:
    """How much each channel of the image weighs, and whether the filters look learnt."""
    outputs, inputs = weight.shape[:2]
    magnitudes, axis = p.absolute(p.reshape(weight, (outputs, 9 * inputs))), int(is_flipped)
    gains = p.reshape(p.reduce_sum(magnitudes, [axis]), (outputs, 1) if is_flipped else (inputs, 9))
    gains = p.reshape(p.maximum(p.reduce_sum(gains, [1]), _LEAST_GAIN), gains.shape[:1])
    wholes = p.reduce_sum(p.cast(p.equal(magnitudes, p.rint(magnitudes)), DType.INT32), [axis])
    return gains, all_true(p.reduce_sum(wholes, [1 - axis]) <= _MOST_WHOLE_WEIGHTS)


def _filter_gradient(image: Value, grad: Value, before: Ints, side: int, weight_cost: int) -> Value:
    for_image, for_weights, for_products = winograd_matrices(side)
    counts, outputs, inputs = grad.shape[1:3], grad.shape[-1], image.shape[-1]
    tiles = tuple((count + side - 1) // side for count in counts)
    padded = pad_image(image, before, [count * side + 2 for count in tiles])

    def in_tiles() -> Value:
        whole = pad_image(grad, (0, 0), [count * side for count in tiles])
        right = _transformed(whole, _transposed(for_products), tiles, side)
        left = swap_last_axes(_transformed(padded, for_image, tiles, side))
        products = p.matmul(left, right)
        sums = p.winograd_transform(products, _transposed(for_weights), (0, 1), (1, 2))
        # Sparse channels may never meet, and an optimizer would scale their noise up to a step.
        scale = p.reshape(p.reduce_sum(p.absolute(products), [0, 1]), (inputs, 1, 1, outputs))
        noise = scale * float(_NOISE[side] * np.finfo(image.dtype.value).eps)
        return p.select(p.absolute(sums) < noise, 0, sums)

    def directly() -> Value:
        return p.transpose(_direct_filter_gradient(padded, grad), [1, 2, 3, 0])

    # The products are as large as the transformed filters, and are read twice.
    pixels = sizes.hint(sizes.product(grad.shape[:-1]))
    if 9 * pixels <= (side + 2) ** 2 * (pixels / side**2 + 2 * weight_cost):
        return _direct_filter_gradient(padded, grad)
    # Each pixel of either operand must meet an even window of the other, and each tap its share.
    of_image, of_grad = _energy(image), _energy(grad)
    is_safe = _is_even(of_image, before, counts, side)
    is_safe &= _is_even(of_grad, opposite_padding(before), image.shape[1:3], side)
    met = _windows(pad_image(of_image, before, [count + 2 for count in counts]), counts)
    shares = p.reduce_sum(met * p.reshape(of_grad, (*met.shape[:3], 1, 1, 1)), range(3))
    is_safe &= all_true(p.reduce_sum(shares, [3, 4]) <= shares * _MOST_UNEVEN)
    return p.transpose(_either(is_safe, in_tiles, directly), [3, 0, 1, 2])


def _direct_filter_gradient(padded: Value, grad: Value) -> Value:
    pixels, outputs, inputs = sizes.product(grad.shape[:-1]), grad.shape[-1], padded.shape[-1]
    patches = p.transpose(_windows(padded, grad.shape[1:3]), [0, 1, 2, 5, 3, 4])
    left = swap_last_axes(p.reshape(grad, (pixels, outputs)))
    sums = p.matmul(left, p.reshape(patches, (pixels, 9 * inputs)))
    return p.reshape(sums, (outputs, inputs, 3, 3))


def _either(flag: Value, first: Callable[[], Value], second: Callable[[], Value]) -> Value:
    builder, arms = current_builder(), [Block(), Block()]
    for arm, compute in zip(arms, (first, second), strict=True):
        with builder.inside(arm):
            arm.results = [compute()]
    return builder.add(p.branch, [flag], [arms[0].results[0].type], blocks=arms).output


def _windows(image: Value, counts: Shape, dilation: int = 1) -> Value:
    return p.windows(image, counts, (3, 3), (1, 1), (dilation, dilation))


def _window_sums(image: Value, counts: Shape, dilation: int = 1) -> Value:
    sums = p.reduce_sum(_windows(image, counts, dilation), [3, 4])
    return p.reshape(sums, (image.shape[0], *counts, 1))


def _energy(image: Value, gains: Value | None = None) -> Value:
    """Each pixel's sum of squares, in float64, where that of no float32 overflows or vanishes."""
    terms = p.cast(image, DType.FLOAT64)
    terms = terms if gains is None else terms * p.cast(gains, DType.FLOAT64)
    return p.reduce_sum(terms * terms, [3])


def _is_even(energy: Value, before: Ints, counts: Shape, side: int) -> Value:
    """Whether each window holds its share of the energy that a tile around it can reach."""
    reach = side - 1
    starts, wider = tuple(size + reach for size in before), tuple(n + 2 * reach for n in counts)
    within = _window_sums(pad_image(energy, starts, [n + 2 for n in wider]), wider)
    around = _window_sums(within, counts, reach)
    most = p.minimum(crop_image(within, (reach, reach), counts) * _MOST_UNEVEN, _MOST_ENERGY)
    return all_true(around <= most)


def _transformed(image: Value, matrix: Matrix, tiles: Shape, side: int) -> Value:
    """The Winograd transform of each tile, as `[*square, tiles, channels]`."""
    span, count = len(matrix[0]), sizes.product((image.shape[0], *tiles))
    squares = p.windows(image, tiles, (span, span), (side, side), (1, 1))
    result = p.winograd_transform(squares, matrix, (3, 4), (0, 1))
    return p.reshape(result, (len(matrix), len(matrix), count, image.shape[-1]))


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))
