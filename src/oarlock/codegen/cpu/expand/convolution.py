"""Expands convolutions for a CPU: channels go last, and each takes the form that costs least.

That is Winograd's, a matrix product with the windows of the image, or a sum across narrow groups.
"""

from collections.abc import Sequence

from oarlock.codegen.cpu.expand.convolve_3x3 import convolve_3x3, transformed_filters
from oarlock.graph import Graph, Node, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.idioms import move_axis, swap_last_axes
from oarlock.ops.formulas.sliding import crop_image, pad_image, tap_axes
from oarlock.schedule.target import Target, Thresholds
from oarlock.transforms.rewriting import Rewriter

_NARROW = 8  # The channels of a group that are too few for a matrix product.


def expand_convolutions(graph: Graph, target: Target) -> Graph:
    if not any(node.op in (p.convolve, p.convolve_transposed) for node in graph.body.walk()):
        return graph
    return _ConvolutionExpansion(graph, target.thresholds).run()


class _ConvolutionExpansion(Rewriter):
    def __init__(self, source: Graph, costs: Thresholds) -> None:
        super().__init__(source)
        self.costs = costs

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.op not in (p.convolve, p.convolve_transposed):
            return self.copy(node)
        image, weight = self.mapped(node.inputs)
        form = self.convolution if node.op is p.convolve else _transposed_convolution
        return [p.contiguous(form(p.contiguous(image), weight, node))]

    def convolution(self, image: Value, weight: Value, node: Node) -> Value:
        outputs, inputs = map(sizes.hint, weight.shape[:2])
        groups, before, counts = (node.attrs[name] for name in ("groups", "before", "counts"))
        if _suits_winograd(node) and (side := self.best_tile(weight, node)):
            operands = image, weight, transformed_filters(weight, side)
            return convolve_3x3.emit(*operands, before=before, counts=counts, is_flipped=False)
        if inputs == 1 < groups or max(inputs, outputs // groups) <= _NARROW <= groups:
            result = _across_groups(image, weight, node, groups)
        else:
            result = by_products(_windows(image, node), weight, tap_axes(image), groups)
        return p.reshape(result, node.output.shape)

    def best_tile(self, weight: Value, node: Node) -> int | None:
        """The side of Winograd's tiles that cost least, or None if the plain sum does."""
        batch, height, width, _ = map(sizes.hint, node.output.shape)
        outputs, inputs = map(sizes.hint, weight.shape[:2])
        costs = self.costs
        weight_cost = costs.fixed_weight_cost if _is_fixed(weight) else costs.weight_cost

        def cost(side: int | None) -> int:
            if side is None:
                return 9 * inputs * outputs * (batch * height * width + costs.fixed_weight_cost)
            tiles = batch * -(-height // side) * -(-width // side)
            products = inputs * outputs * (tiles + weight_cost)
            return (side + 2) ** 2 * (products + tiles * (inputs + outputs) * costs.image_cost)

        return min([None, 2, 4], key=cost)


def _suits_winograd(node: Node) -> bool:
    (image, weight), attrs = node.inputs, node.attrs
    is_dense = attrs["groups"] == 1 and attrs["strides"] == attrs["dilations"] == (1, 1)
    axes = zip(attrs["padded"], attrs["before"], image.shape[1:-1], strict=True)
    margins = [n for padded, before, size in axes for n in (before, padded - before - size)]
    return is_dense and weight.shape[2:] == (3, 3) and all(n in (0, 1, 2) for n in margins)


def _is_fixed(weight: Value) -> bool:
    """Whether it is a constant, or a view of one, so that rearranging it costs a call nothing."""
    while weight.node is not None and weight.node.op in (p.reshape, p.transpose, p.broadcast):
        (weight,) = weight.node.inputs
    return weight.node is not None and weight.node.op is p.constant


def _windows(image: Value, node: Node) -> Value:
    attrs, taps = node.attrs, node.inputs[1].shape[2:]
    padded = pad_image(image, attrs["before"], attrs["padded"])
    return p.windows(padded, attrs["counts"], taps, attrs["strides"], attrs["dilations"])


def _across_groups(image: Value, weight: Value, node: Node, groups: int) -> Value:
    """A grouped convolution as a sum, vectorized across groups too narrow for a matrix product."""
    inputs, taps = weight.shape[1], tap_axes(image)
    if inputs != 1:
        grouped = swap_last_axes(p.reshape(image, (*image.shape[:-1], groups, inputs)))
        image = p.reshape(grouped, image.shape)
    patches = _windows(image, node)
    lead = patches.shape[: taps.start]
    patches = p.reshape(patches, (*lead, 1, *weight.shape[2:], inputs, groups))
    patches = move_axis(patches, taps.stop + 1, taps.start + 1)
    filters = p.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    filters = p.contiguous(move_axis(filters, 0, filters.rank - 1))
    sums = p.reduce_sum(patches * filters, range(taps.start + 1, taps.stop + 2))
    sums = sums if filters.shape[0] == 1 else p.contiguous(sums)  # And so is its gradient.
    return move_axis(sums, taps.start, sums.rank - 1)


def by_products(patches: Value, weight: Value, taps: range, groups: int) -> Value:
    """A convolution as a matrix product (im2col): `[pixels, groups, outputs of a group]`."""
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    pixels, depth = sizes.product(patches.shape[: taps.start]), sizes.product(weight.shape[1:])
    patches = p.reshape(patches, (*patches.shape[:-1], groups, inputs))
    places, (group, channel) = range(taps.start), range(taps.stop, patches.rank)
    # Whichever operand is smaller is rearranged to suit the other.
    if depth != inputs and sizes.hint(pixels) < sizes.hint(outputs) and not _is_fixed(weight):
        columns = p.transpose(patches, [group, channel, *taps, *places])
        filters = p.reshape(weight, (groups, outputs, depth))
        return move_axis(p.matmul(filters, p.reshape(columns, (groups, depth, pixels))), 2, 0)
    rows = p.reshape(move_axis(patches, group, 0), (groups, pixels, depth))
    filters = p.reshape(move_axis(weight, 1, weight.rank - 1), (groups, outputs, depth))
    return move_axis(p.matmul(rows, swap_last_axes(filters)), 0, 1)


def _transposed_convolution(image: Value, weight: Value, node: Node) -> Value:
    attrs = node.attrs
    patches = _contributions(image, weight, attrs["groups"])
    whole = (image.shape[0], *attrs["padded"], patches.shape[-1])
    result = p.overlap_add(patches, whole, attrs["strides"], attrs["dilations"])
    return crop_image(result, attrs["before"], attrs["counts"])


def _contributions(image: Value, weight: Value, groups: int) -> Value:
    """`[batch, *places, *taps, channels]`: what each pixel adds to its window of the result."""
    lead, (inputs, outputs, *taps) = image.shape[:-1], weight.shape
    filters = p.reshape(weight, (groups, inputs // groups, outputs, *taps))
    if inputs == groups > 1 and outputs == 1:
        filters = p.reshape(p.contiguous(move_axis(filters, 0, filters.rank - 1)), (*taps, inputs))
        return p.reshape(image, (*lead, *[1] * len(taps), inputs)) * filters
    filters = move_axis(filters, 2, filters.rank - 1)
    filters = p.reshape(filters, (*filters.shape[:2], sizes.product(filters.shape[2:])))
    rows = p.reshape(image, (sizes.product(lead), groups, inputs // groups))
    patches = p.reshape(p.matmul(move_axis(rows, 1, 0), filters), (groups, *lead, *taps, outputs))
    return p.reshape(move_axis(patches, 0, patches.rank - 2), (*lead, *taps, groups * outputs))
