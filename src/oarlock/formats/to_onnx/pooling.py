"""The ONNX forms of pooling and unpooling."""

from typing import Any

import numpy as np

from oarlock.formats.to_onnx.images import in_layout, padding_attributes, sliding_over
from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.formats.to_onnx.rules import fixed, rule
from oarlock.formats.to_onnx.terms import Term
from oarlock.graph import DType, Node, Shape, Size, Value
from oarlock.graph.sizes import bounds, maximum, minimum, product
from oarlock.ops.formulas.sliding import Sliding, spatial_shape
from oarlock.ops.registry import Options, only_if

_LOWEST = np.finfo("float32").min  # What eager's maximum starts from.


@rule("pool2d", "pool3d")
def pool(w: NodeWriter, node: Node, x: Value, window: Any, options: Options) -> str:
    layout, kind, ceil_mode = options.data_format, options.pooling_type, options.ceil_mode
    fixed(window)
    name = "MaxPool" if kind == "max" else "AveragePool"
    if options.global_pooling or (options.adaptive and set(window) == {1}):
        return in_layout(w, x, layout, lambda y: w.op(f"Global{name}", y))
    sizes: Any = spatial_shape(x, layout)
    if options.adaptive:
        if not all(type(n) is int and n % k == 0 for n, k in zip(sizes, window, strict=True)):
            return in_layout(
                w, x, layout, lambda y: _bins(Term(w, y, x.dtype), kind, sizes, window)
            )
        window = [size // count for size, count in zip(sizes, window, strict=True)]
        options.strides, options.paddings = window, [0] * len(sizes)
        options.padding_algorithm, ceil_mode = "VALID", False
    strides, sliding = options.strides, sliding_over(sizes, window, [1] * len(sizes), options)
    if options.padding_algorithm == "SAME":  # Windows end with the padding, unless they skip.
        only_if(not ceil_mode or all(s <= k for s, k in zip(strides, window, strict=True)))
        ceil_mode = False
    counts_padding = kind == "avg" and not options.exclusive and any(n != 0 for n in sliding.before)
    attributes = padding_attributes(sliding)
    if attributes is None or not _pools_alike(sliding, sizes, ceil_mode, counts_padding):
        arguments = kind, sliding, sizes, ceil_mode, options.exclusive
        return in_layout(w, x, layout, lambda y: _after_padding(Term(w, y, x.dtype), *arguments))
    attributes |= {"kernel_shape": window, "strides": strides, "ceil_mode": int(ceil_mode) or None}
    attributes["count_include_pad"] = None if kind == "max" else int(counts_padding)
    return in_layout(w, x, layout, lambda y: w.op(name, y, **attributes))


def _pools_alike(sliding: Sliding, sizes: Shape, ceil_mode: bool, counts_padding: bool) -> bool:
    """Whether ONNX's own padding gives eager's windows, and its divisors."""
    for size, taps, step, _, before, after in zip(sizes, *sliding, strict=True):
        # Eager counts as much padding after the image as there is before it.
        if counts_padding and before != after:
            return False
        # It pools an image that is smaller than the window too, and counts only what is there.
        is_short = max(bounds(size)[0], 1) + bounds(before + after)[0] < taps
        if is_short and step > 1 and (counts_padding or isinstance(size, int)):
            return False
        # It keeps a window that has only padding, which ONNX refuses or drops.
        has_pads = isinstance(before, int) and isinstance(after, int)
        if has_pads and max(before, after + (step - 1) * ceil_mode) >= taps:
            return False
    return True


def _after_padding(
    x: Term, kind: str, sliding: Sliding, sizes: Shape, ceil_mode: bool, exclusive: bool
) -> str:
    """Pads the image as far as eager's windows reach, and pools that."""
    w, rank = x.w, len(sizes)
    ends: list[Size] = []
    shares = x.like(1)
    for axis, (size, taps, step, _, before, after) in enumerate(zip(sizes, *sliding, strict=True)):
        room = before + size + after - taps + (step - 1) * ceil_mode
        count = maximum(room, 0) // step + minimum(room + step - 1, 0) // step + 1  # As C divides.
        ends.append(maximum((count - 1) * step + taps - before - size, 0))
        starts = Term.range(w, count) * step - before
        stops = (starts + taps).op("Min", size if exclusive else size + before)
        lengths = stops - (starts.op("Max", 0) if exclusive else starts)
        shares = shares * (lengths.cast(x.dtype) / taps).reshape(-1, *[1] * (rank - 1 - axis))
    fill = w.number(_LOWEST if kind == "max" else 0, x.dtype)
    padded = x.op("Pad", w.integers([0, 0, *sliding.before, 0, 0, *ends]), fill)
    attributes = {"kernel_shape": sliding.taps, "strides": sliding.strides}
    if kind == "max":
        return padded.op("MaxPool", **attributes).name
    return (padded.op("AveragePool", **attributes) / shares).name


def _bins(x: Term, kind: str, sizes: Shape, counts: list[int]) -> str:
    """Pools windows of unequal lengths. A shorter repeats its last element, which a sum skips."""
    w = x.w
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True), 2):
        bins = Term.range(w, count).unsqueeze(1)
        first, last = bins * size / count, ((bins + 1) * size - 1) / count
        places = first + Term.range(w, size // count + 2)
        x = x.op("Gather", places.op("Min", last), axis=axis)
        if kind == "max":
            x = x.reduce("Max", axis + 1)
        else:
            inner = [1] * (len(sizes) + 1 - axis)
            is_inside = (last >= places).reshape(count, -1, *inner)
            lengths = (last - first + 1).cast(x.dtype).reshape(count, *inner)
            x = x.where(is_inside, 0).reduce("Sum", axis + 1) / lengths
    return x.name


@rule("max_pool2d_with_index", "max_pool3d_with_index")
def pool_with_index(w: NodeWriter, node: Node, x: Value, window: Any, options: Options) -> Any:
    implied = {"data_format": "NCHW", "pooling_type": "max", "padding_algorithm": "EXPLICIT"}
    values = pool(w, node, x, window, Options(**vars(options), **implied, exclusive=True))
    last = w.nodes[-1]
    if last.op_type != "MaxPool" or last.input[0] != w.name_of(x):
        return [values, None]
    last.output.append(places := next(w.names))  # These count through the whole batch.
    return [values, (Term(w, places, DType.INT64) % product(x.shape[2:])).cast(DType.INT32).name]


@rule("unpool", "unpool3d")
def unpool(w: NodeWriter, node: Node, x: Value, places: Value, *_: Any) -> str:
    only_if(not node.binds)
    rows, shape = (*x.shape[:2], product(x.shape[2:])), node.output.shape
    values, index = (Term.of(w, given).reshape(*rows) for given in (x, places))
    blank = values.like(0).expand(*shape[:2], product(shape[2:]))
    return blank.op("ScatterElements", index, values, axis=2).reshape(*shape).name
