"""The ONNX forms of the ops that convolve, pad or sample an image, or pick its boxes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.formats.to_onnx.rules import fixed, rule
from oarlock.formats.to_onnx.terms import Term
from oarlock.graph import DType, Node, Shape, Size, Value
from oarlock.graph.sizes import minimum
from oarlock.ops.formulas.sliding import Sliding, spatial_shape
from oarlock.ops.registry import Options, only_if


def in_layout(w: NodeWriter, x: Value, layout: str, compute: Callable[[str], str]) -> str:
    """Applies `compute` to `x` with its channels first, as ONNX has them."""
    if not layout.endswith("C"):
        return compute(w.name_of(x))
    y = compute(w.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]))
    return w.transpose(y, [0, *range(2, x.rank), 1])


def sliding_over(sizes: Shape, taps: Any, dilations: Any, options: Options) -> Sliding:
    strides, paddings, algorithm = options.strides, options.paddings, options.padding_algorithm
    fixed(strides, dilations, paddings, algorithm)
    sliding = Sliding.over(sizes, tuple(taps), strides, dilations, paddings, algorithm)
    if algorithm == "SAME" and set(taps) == {1}:
        return sliding._replace(before=(0,) * len(sizes), after=(0,) * len(sizes))
    return sliding


def padding_attributes(sliding: Sliding) -> dict[str, Any] | None:
    """The attributes for a padding, or None. `SAME_UPPER` crops where windows skip pixels."""
    pads = [*sliding.before, *sliding.after]
    if all(isinstance(size, int) for size in pads):
        return {"pads": pads}
    pairs = zip(sliding.taps, sliding.strides, strict=True)
    is_gapless = all(isinstance(taps, int) and step <= taps for taps, step in pairs)
    return {"auto_pad": "SAME_UPPER"} if is_gapless else None


@rule("conv2d", "conv3d", "depthwise_conv2d")
def convolution(w: NodeWriter, node: Node, x: Value, weight: Value, options: Options) -> str:
    sizes = spatial_shape(x, options.data_format)
    sliding = sliding_over(sizes, weight.shape[2:], options.dilations, options)
    padding = padding_attributes(sliding)
    attributes = (padding or {}) | {"strides": options.strides, "group": options.groups}
    attributes["dilations"] = None if options.padding_algorithm == "SAME" else options.dilations

    def convolve(image: str) -> str:
        if padding is None:
            image = w.op("Pad", image, w.integers([0, 0, *sliding.before, 0, 0, *sliding.after]))
        return w.op("Conv", image, weight, **attributes)

    return in_layout(w, x, options.data_format, convolve)


@rule("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def transposed(w: NodeWriter, node: Node, x: Value, weight: Value, options: Options) -> str:
    strides, extra, layout = options.strides, options.output_padding, options.data_format
    only_if(options.padding_algorithm != "SAME")
    old, new = spatial_shape(x, layout), spatial_shape(node.output, layout)
    sliding = sliding_over(old, weight.shape[2:], options.dilations, options)
    attributes: dict[str, Any] = {"pads": [*sliding.before, *sliding.after]}
    if options.output_size != []:
        sides = zip(old, sliding.padded(new), strides, sliding.spans, strict=True)
        extra = [whole - (size - 1) * step - span for size, whole, step, span in sides]
    is_cropped = not all(isinstance(n, int) for n in extra)
    attributes |= {"strides": strides, "group": options.groups, "dilations": options.dilations}
    attributes["output_padding"] = [step - 1 for step in strides] if is_cropped else extra or None

    def convolve(image: str) -> str:
        y, axes = w.op("ConvTranspose", image, weight, **attributes), [*range(2, x.rank)]
        return w.slice(y, axes, [0] * len(axes), new) if is_cropped else y

    only_if(not (is_cropped and node.binds))
    return in_layout(w, x, layout, convolve)


@rule("deformable_conv")
def deformable_convolution(w: NodeWriter, node: Node, x: Value, options: Options) -> str:
    offsets, weight, strides = options.offset, options.filter, options.strides
    dilations, paddings, groups = options.dilations, options.paddings, options.groups
    w.since(16)
    fixed(weight.shape)
    (images, channels), (height, width) = x.shape[:2], offsets.shape[2:]
    taps, batch = np.argwhere(np.ones(weight.shape[2:])), images * options.deformable_groups
    moves = Term.of(w, offsets).reshape(batch, len(taps), 2, height, width)
    coordinates, pixels = [], height * width
    for axis in (1, 0):
        steps = Term.range(w, offsets.shape[2 + axis], x.dtype).unsqueeze(1 - axis) * strides[axis]
        starts = (taps[:, axis] * dilations[axis] - paddings[axis]).reshape(-1, 1, 1, 1)
        at = moves.part(axis, axis + 1, 2) + steps + starts
        coordinates.append(
            ((at * 2 + 1) / x.shape[2 + axis] - 1).reshape(batch, len(taps), pixels, 1)
        )
    planes = Term.of(w, x).reshape(batch, channels // options.deformable_groups, *x.shape[2:])
    seen = planes.op("GridSample", coordinates[0].join(coordinates[1]))
    if options.mask is not None:
        seen = seen * Term.of(w, options.mask).reshape(batch, 1, len(taps), pixels)
    filters = Term.of(w, weight).reshape(groups, weight.shape[0] // groups, -1)
    mixed = filters.op("MatMul", seen.reshape(images, groups, weight.shape[1] * len(taps), pixels))
    return mixed.reshape(images, weight.shape[0], height, width).name


@rule("pad3d")
def pad(w: NodeWriter, node: Node, x: Value, paddings: Any, options: Options) -> str:
    mode, layout = options.mode, options.data_format
    only_if(isinstance(paddings, list) and mode != "circular")
    sides = [paddings[4 + side :: -2] for side in (0, 1)]
    pads = [n for side in sides for n in ([0, *side, 0] if layout.endswith("C") else [0, 0, *side])]
    mode = "edge" if mode == "replicate" else mode
    return w.op("Pad", x, w.integers(pads), w.number(options.pad_value, x.dtype), mode=mode)


@rule("grid_sample")
def grid_sample(w: NodeWriter, node: Node, x: Value, grid: Value, options: Options) -> str:
    mode, padding, aligns = options.mode, options.padding_mode, options.align_corners
    w.since(16 if x.rank == 4 else 20)
    # `GridSample` rounds before it reflects, which sends a tie to the other pixel.
    only_if((mode, padding) != ("nearest", "reflection") and x.dtype is not DType.FLOAT64)
    mode = "linear" if mode == "bilinear" and w.opset >= 20 else mode
    return w.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=int(aligns))


@rule("roi_align")
def roi_align(w: NodeWriter, node: Node, x: Value, boxes: Value, options: Options) -> str:
    w.since(16)
    only_if(options.boxes_num is not None)
    ends = w.op("CumSum", w.cast(options.boxes_num, DType.INT64), w.size(0))
    rows = w.unsqueeze(w.range(boxes.shape[0]), 1)
    is_past = w.cast(w.op("GreaterOrEqual", rows, ends), DType.INT64)
    return w.op(
        "RoiAlign",
        *(x, boxes, w.reduce("ReduceSum", is_past, [1], False)),
        output_height=options.pooled_height,
        output_width=options.pooled_width,
        spatial_scale=float(options.spatial_scale),
        sampling_ratio=max(options.sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel" if options.aligned else "output_half_pixel",
    )


def _highest(w: NodeWriter, scores: str, count: int, size: Size, zero: str) -> str:
    """A mask of the `count` highest along the last axis, whose length is `size`."""
    _, places = w.several("TopK", 2, scores, w.integers([minimum(size, count)]))
    marks = w.op("Expand", w.op("Exp", zero), w.op("Shape", places))
    blank = w.op("Expand", zero, w.op("Shape", scores))
    return w.cast(w.op("ScatterElements", blank, places, marks, axis=-1), DType.BOOL)


@rule("multiclass_nms3")
def nms(w: NodeWriter, node: Node, boxes: Value, scores: Value, options: Options) -> list[str]:
    most_before, most_after = options.nms_top_k, options.keep_top_k
    overlap, least = options.nms_threshold, options.score_threshold
    only_if(options.rois_num is None and scores.rank == 3 and scores.dtype is DType.FLOAT32)
    only_if(boxes.shape[-1] == 4 and options.nms_eta == 1)
    images, classes, places = scores.shape
    zero, lowest = w.number(0, scores.dtype), np.float32(-np.inf)
    eligible = w.name_of(scores)
    if most_before >= 0:
        eligible = w.op("Where", _highest(w, eligible, most_before, places, zero), scores, lowest)
    labels = w.unsqueeze(w.range(classes), 1)
    is_background = w.op("Equal", labels, w.size(options.background_label))
    eligible = w.op("Where", is_background, lowest, eligible)
    # A box whose corners are swapped has no area. `NonMaxSuppression` would swap them back.
    low, high = (Term.of(w, boxes).part(at, at + 2) for at in (0, 2))
    extents = low.join((high + int(not options.normalized)).where(high >= low, low)).name
    limits = w.integers([places]), np.float32(overlap), np.float32(least)
    picks = w.op("NonMaxSuppression", extents, eligible, *limits)  # Image, class and box.
    if most_after >= 0:
        shape = w.op("Shape", scores)
        kept = w.op(
            "ScatterND", w.op("Expand", lowest, shape), picks, w.op("GatherND", scores, picks)
        )
        rows = w.reshape(kept, (images, classes * places))
        mask = w.reshape(_highest(w, rows, most_after, classes * places, zero), scores.shape)
        picks = w.op("Compress", picks, w.op("GatherND", mask, picks), axis=0)
    image, label, place = (w.slice(picks, [1], [i], [i + 1]) for i in range(3))
    corners = w.op("GatherND", boxes, w.op("Concat", image, place, axis=1))
    columns = w.cast(label, scores.dtype), w.unsqueeze(w.op("GatherND", scores, picks), 1), corners
    index = w.op("Add", w.op("Mul", image, w.size(places)), place)
    is_in = w.op("Equal", image, w.range(images))
    totals = w.reduce("ReduceSum", w.cast(is_in, DType.INT32), [0], False)
    return [w.op("Concat", *columns, axis=1), w.cast(index, DType.INT32), totals]
