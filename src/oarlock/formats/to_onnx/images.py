"""The ONNX forms of the ops that slide a window over an image, resample it, or pick its boxes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.formats.files.program import INTERPOLATIONS
from oarlock.formats.to_onnx.kernels import fixed, rule
from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.formats.to_onnx.terms import Term
from oarlock.graph import DType, Node, Size, Value
from oarlock.graph.sizes import bounds, minimum, product
from oarlock.ops.formula_table import only_if

_EXACT_SCALES = [2.0**power for power in range(-5, 6)]


def _in_layout(w: NodeWriter, x: Value, layout: str, compute: Callable[[str], str]) -> str:
    """ONNX has channels first."""
    if not layout.endswith("C"):
        return compute(w.name_of(x))
    y = compute(w.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]))
    return w.transpose(y, [0, *range(2, x.rank), 1])


def _spatial(x: Value, layout: str) -> tuple[Size, ...]:
    return x.shape[1:-1] if layout.endswith("C") else x.shape[2:]


def _padding(x: Value, paddings: list[int], algorithm: str) -> dict[str, Any]:
    fixed(paddings)
    if algorithm == "SAME":
        return {"auto_pad": "SAME_UPPER"}
    if algorithm == "VALID":
        return {"pads": [0] * 2 * (x.rank - 2)}
    is_even = len(paddings) == x.rank - 2
    return {"pads": paddings * 2 if is_even else paddings[::2] + paddings[1::2]}


@rule("conv2d", "conv3d", "depthwise_conv2d")
def convolution(w: NodeWriter, node: Node, x: Value, weight: Value, *options: Any) -> str:
    strides, paddings, algorithm, dilations, groups, layout = options
    if isinstance(groups, list):  # These two come in either order, by the op.
        groups, dilations = dilations, groups
    attributes = _padding(x, paddings, algorithm) | {"strides": strides, "group": groups}
    attributes["dilations"] = None if algorithm == "SAME" else dilations
    return _in_layout(w, x, layout, lambda x: w.op("Conv", x, weight, **attributes))


@rule("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def transposed_convolution(
    w: NodeWriter, node: Node, x: Value, weight: Value, *options: Any
) -> str:
    strides, paddings, extra, wanted, algorithm, groups, dilations, layout = options
    only_if(algorithm != "SAME")
    attributes = _padding(x, paddings, algorithm)
    if wanted != []:
        pads, count = attributes["pads"], x.rank - 2
        before, after = _spatial(x, layout), _spatial(node.output, layout)
        spans = [dilations[i] * (weight.shape[2 + i] - 1) + 1 for i in range(count)]
        extra = [
            after[i] - (before[i] - 1) * strides[i] - spans[i] + pads[i] + pads[count + i]
            for i in range(count)
        ]
    is_cropped = not all(isinstance(own, int) for own in extra)
    attributes |= {"strides": strides, "group": groups, "dilations": dilations}
    attributes["output_padding"] = [step - 1 for step in strides] if is_cropped else extra or None

    def convolve(image: str) -> str:
        y, axes = w.op("ConvTranspose", image, weight, **attributes), [*range(2, x.rank)]
        return w.slice(y, axes, [0] * len(axes), _spatial(node.output, layout)) if is_cropped else y

    only_if(not (is_cropped and node.binds))
    return _in_layout(w, x, layout, convolve)


@rule("pool2d", "pool3d")
def pool(w: NodeWriter, node: Node, x: Value, window: Any, *options: Any) -> str:
    strides, paddings, ceil_mode, exclusive, layout, kind, is_global, adapts, algorithm = options
    fixed(window)
    name = "MaxPool" if kind == "max" else "AveragePool"
    if is_global or (adapts and set(window) == {1}):
        return _in_layout(w, x, layout, lambda x: w.op(f"Global{name}", x))
    sizes: Any = _spatial(x, layout)
    if adapts:
        if not all(type(n) is int and n % k == 0 for n, k in zip(sizes, window, strict=True)):
            only_if(kind == "avg")
            return _in_layout(w, x, layout, lambda y: _averages(w, y, x.dtype, sizes, window))
        strides = window = [size // count for size, count in zip(sizes, window, strict=True)]
        paddings, algorithm, ceil_mode = [], "VALID", False
    attributes = _padding(x, paddings, algorithm)
    if ceil_mode and "pads" in attributes:
        # Paddle keeps a last window that starts in the padding, and ONNX drops it.
        ends = zip(strides, window, attributes["pads"][len(window) :], strict=True)
        only_if(all(stride <= span - pad for stride, span, pad in ends))
        attributes["ceil_mode"] = 1
    attributes |= {"kernel_shape": window, "strides": strides}
    attributes["count_include_pad"] = None if kind == "max" else int(not exclusive)
    return _in_layout(w, x, layout, lambda x: w.op(name, x, **attributes))


def _averages(w: NodeWriter, x: str, dtype: DType, sizes: Any, counts: list[int]) -> str:
    """Windows of unequal lengths, as a product with a matrix of weights along each axis."""
    rank = 2 + len(sizes)
    for size, count in zip(sizes[::-1], counts[::-1], strict=True):
        at = w.unsqueeze(w.op("Range", w.size(0), w.size(size), w.size(1)), 1)
        starts, ends = (w.op("Mul", np.arange(count) + i, w.size(size)) for i in (0, 1))
        scaled = w.op("Mul", at, w.size(count))
        is_after = w.op("Greater", w.op("Add", scaled, w.size(count)), starts)
        is_inside = w.cast(w.op("And", is_after, w.op("Less", scaled, ends)), dtype)
        weights = w.op("Div", is_inside, w.reduce("ReduceSum", is_inside, [0], True))
        x = w.transpose(w.op("MatMul", x, weights), [0, 1, rank - 1, *range(2, rank - 1)])
    return x


@rule("max_pool2d_with_index", "max_pool3d_with_index")
def pool_with_index(w: NodeWriter, node: Node, x: Value, *options: Any) -> list[str | None]:
    window, strides, paddings, is_global, adapts, ceil_mode = options
    rest = ceil_mode, True, "NCHW", "max", is_global, adapts, "EXPLICIT"
    values = pool(w, node, x, window, strides, paddings, *rest)
    if w.nodes[-1].op_type != "MaxPool":
        return [values, None]
    w.nodes[-1].output.append(places := next(w.names))  # These count through the whole batch.
    return [values, (Term(w, places, DType.INT64) % product(x.shape[2:])).cast(DType.INT32).name]


@rule("unpool", "unpool3d")
def unpool(w: NodeWriter, node: Node, x: Value, places: Value, *_: Any) -> str:
    only_if(not node.binds)
    values, shape = Term.of(w, x).reshape(0, 0, -1), node.output.shape
    blank = values.like(0).expand(*shape[:2], product(shape[2:]))
    filled = blank.op("ScatterElements", Term.of(w, places).reshape(0, 0, -1), values, axis=2)
    return filled.reshape(*shape).name


@rule("deformable_conv")
def deformable_convolution(w: NodeWriter, node: Node, x: Value, *options: Any) -> str:
    offsets, weight, mask, strides, paddings, dilations, offset_groups, groups, _ = options
    w.since(16)
    fixed(weight.shape)
    images, (height, width) = x.shape[0], offsets.shape[2:]
    taps, batch = np.argwhere(np.ones(weight.shape[2:])), images * offset_groups
    moves = Term.of(w, offsets).reshape(batch, len(taps), 2, height, width)
    coordinates = []
    for axis in (1, 0):
        steps = Term.range(w, offsets.shape[2 + axis], x.dtype).unsqueeze(1 - axis) * strides[axis]
        starts = (taps[:, axis] * dilations[axis] - paddings[axis]).reshape(-1, 1, 1, 1)
        at = moves.part(axis, axis + 1, 2) + steps + starts
        coordinates.append(((at * 2 + 1) / x.shape[2 + axis] - 1).reshape(0, 0, -1, 1))
    planes = Term.of(w, x).reshape(batch, -1, *x.shape[2:])
    seen = planes.op("GridSample", coordinates[0].join(coordinates[1]))
    if mask is not None:
        seen = seen * Term.of(w, mask).reshape(batch, 1, len(taps), -1)
    filters = Term.of(w, weight).reshape(groups, weight.shape[0] // groups, -1)
    mixed = filters.op("MatMul", seen.reshape(images, groups, -1, height * width))
    return mixed.reshape(images, -1, height, width).name


def _scales_exactly(x: Value, y: Value, layout: str, scales: Any) -> bool:
    """Whether each side changes by a power of two, so that no coordinate is rounded."""
    if scales:
        return all(scale in _EXACT_SCALES for scale in scales)
    sides = zip(_spatial(x, layout), _spatial(y, layout), strict=True)
    ratios = [scale.as_integer_ratio() for scale in _EXACT_SCALES]
    return all(any(old * up == new * down for up, down in ratios) for old, new in sides)


@rule(*INTERPOLATIONS)
def interpolation(w: NodeWriter, node: Node, x: Value, *options: Any) -> str:
    size, size_list, scale_tensor, layout, *given, scales, method, aligns, align_mode = options
    count = x.rank - 2
    attributes: dict[str, Any] = {"mode": "linear"}
    # They differ for a result of one element, which only eager's bilinear takes from the start.
    centred = "pytorch_half_pixel" if method == "bilinear" else "half_pixel"
    grid = centred if align_mode == 0 else "asymmetric"
    if method == "nearest":
        # `Resize` divides where eager multiplies, and may round to the neighbour. The formula does
        # not, but it takes no tensor for a scale.
        factors = None if size_list or size is not None else scales
        is_exact = not aligns and _scales_exactly(x, node.output, layout, factors)
        only_if(is_exact or scale_tensor is not None)
        rounding = "round_prefer_ceil" if aligns else "floor"
        attributes, grid = {"mode": "nearest", "nearest_mode": rounding}, "asymmetric"
    elif method == "bicubic":
        only_if(aligns or 1 not in _spatial(node.output, layout))
        attributes, grid = {"mode": "cubic"}, "half_pixel"
    attributes["coordinate_transformation_mode"] = "align_corners" if aligns else grid

    def resize(image: str) -> str:
        if size_list or size is not None or (scale_tensor is None and not scales):
            wanted = w.vector(size_list or (given[-count:] if size is None else size))
        elif aligns and not node.binds:
            wanted = w.integers(_spatial(node.output, layout))
        else:
            only_if(not aligns)
            fixed(scales)
            own = np.float32(scales) if scale_tensor is None else scale_tensor
            factors = w.op("Expand", w.cast(own, DType.FLOAT32), w.integers([count]))
            factors = w.op("Concat", np.ones(2, "float32"), factors, axis=0)
            return w.op("Resize", image, None, factors, **attributes)
        shape = w.op("Concat", w.slice(w.op("Shape", image), [0], [0], [2]), wanted, axis=0)
        return w.op("Resize", image, None, None, shape, **attributes)

    result = _in_layout(w, x, layout, resize)
    if method == "bicubic" and not aligns:  # Eager takes a single element from before the start.
        for axis in range(1, count + 1) if layout.endswith("C") else range(2, x.rank):
            if bounds(node.output.shape[axis])[0] < 2:
                least = w.size(minimum(x.shape[axis], 2))
                fits = w.op("GreaterOrEqual", w.axis_size(result, axis), least)
                w.check(fits, "the model needs a bicubic result with sides of at least 2")
    return result


@rule("pad3d")
def pad(w: NodeWriter, node: Node, x: Value, paddings: Any, *options: Any) -> str:
    mode, value, layout = options
    only_if(isinstance(paddings, list) and mode != "circular")
    sides = [paddings[4 + side :: -2] for side in (0, 1)]
    pads = [n for own in sides for n in ([0, *own, 0] if layout.endswith("C") else [0, 0, *own])]
    mode = "edge" if mode == "replicate" else mode
    return w.op("Pad", x, w.integers(pads), w.number(value, x.dtype), mode=mode)


@rule("grid_sample")
def grid_sample(w: NodeWriter, node: Node, x: Value, grid: Value, *options: Any) -> str:
    mode, padding, aligns = options
    w.since(16 if x.rank == 4 else 20)
    mode = "linear" if mode == "bilinear" and w.opset >= 20 else mode
    return w.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=int(aligns))


@rule("roi_align")
def roi_align(w: NodeWriter, node: Node, x: Value, boxes: Value, *options: Any) -> str:
    counts, height, width, scale, ratio, is_aligned = options
    w.since(16)
    only_if(counts is not None)
    ends = w.op("CumSum", w.cast(counts, DType.INT64), w.size(0))
    rows = w.unsqueeze(w.op("Range", w.size(0), w.size(boxes.shape[0]), w.size(1)), 1)
    is_past = w.cast(w.op("GreaterOrEqual", rows, ends), DType.INT64)
    return w.op(
        "RoiAlign",
        *(x, boxes, w.reduce("ReduceSum", is_past, [1], False)),
        output_height=height,
        output_width=width,
        spatial_scale=float(scale),
        sampling_ratio=max(ratio, 0),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
    )


def _highest(w: NodeWriter, scores: str, count: int, size: Size, zero: str) -> str:
    """A mask of the `count` highest along the last axis, whose length is `size`."""
    _, places = w.several("TopK", 2, scores, w.integers([minimum(size, count)]))
    marks = w.op("Expand", w.op("Exp", zero), w.op("Shape", places))
    blank = w.op("Expand", zero, w.op("Shape", scores))
    return w.cast(w.op("ScatterElements", blank, places, marks, axis=-1), DType.BOOL)


@rule("multiclass_nms3")
def suppression(w: NodeWriter, node: Node, boxes: Value, scores: Value, *options: Any) -> list[str]:
    counts, least, most_before, most_after, overlap, is_normalized, eta, background = options
    only_if(counts is None and scores.rank == 3 and scores.dtype is DType.FLOAT32 and eta == 1)
    only_if(boxes.shape[-1] == 4)
    images, classes, places = scores.shape
    zero, lowest = w.number(0, scores.dtype), np.float32(-np.inf)
    eligible = w.name_of(scores)
    if most_before >= 0:
        eligible = w.op("Where", _highest(w, eligible, most_before, places, zero), scores, lowest)
    labels = w.unsqueeze(w.op("Range", w.size(0), w.size(classes), w.size(1)), 1)
    eligible = w.op("Where", w.op("Equal", labels, w.size(background)), lowest, eligible)
    extents = boxes if is_normalized else w.op("Add", boxes, np.array([0, 0, 1, 1], "float32"))
    limits = w.integers([places]), np.float32(overlap), np.float32(least)
    picks = w.op("NonMaxSuppression", extents, eligible, *limits)  # Image, class and box.
    if most_after >= 0:
        shape = w.op("Shape", scores)
        kept = w.op(
            "ScatterND", w.op("Expand", lowest, shape), picks, w.op("GatherND", scores, picks)
        )
        rows = w.op("Reshape", kept, w.integers([0, -1]))
        mask = w.op("Reshape", _highest(w, rows, most_after, classes * places, zero), shape)
        picks = w.op("Compress", picks, w.op("GatherND", mask, picks), axis=0)
    image, label, place = (w.slice(picks, [1], [i], [i + 1]) for i in range(3))
    found = w.op("GatherND", boxes, w.op("Concat", image, place, axis=1))
    columns = w.cast(label, scores.dtype), w.unsqueeze(w.op("GatherND", scores, picks), 1), found
    index = w.op("Add", w.op("Mul", image, w.size(places)), place)
    is_in = w.op("Equal", image, w.op("Range", w.size(0), w.size(images), w.size(1)))
    totals = w.reduce("ReduceSum", w.cast(is_in, DType.INT32), [0], False)
    return [w.op("Concat", *columns, axis=1), w.cast(index, DType.INT32), totals]
