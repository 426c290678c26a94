"""The ONNX forms of the primitives that are not elementwise."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from oarlock.formats.export.shapes import added_axes, reversed_axes, window
from oarlock.formats.files.program import ENDLESS
from oarlock.formats.to_onnx.nodes import ELEMENT_TYPES, NodeWriter
from oarlock.graph import DType, ListType, Node, TensorType, sizes
from oarlock.graph.sizes import Size
from oarlock.ops import primitives as p


def _reshape(w: NodeWriter, node: Node, x: str) -> str:
    before, after = node.inputs[0].shape, node.output.shape
    if axes := added_axes(before, after):
        return w.unsqueeze(x, *axes)
    if axes := added_axes(after, before):
        return w.squeeze(x, *axes)
    return w.reshape(x, after, before)


def _broadcast(w: NodeWriter, node: Node, x: str) -> str:
    pairs = zip(node.inputs[0].shape, node.output.shape, strict=True)
    shape = [new if old == 1 else 1 for old, new in pairs]
    return x if all(size == 1 for size in shape) else w.op("Expand", x, w.integers(shape))


def _select(w: NodeWriter, node: Node, flag: str, chosen: str, other: str) -> str:
    if node.output.dtype is not DType.BOOL:
        return w.op("Where", flag, chosen, other)
    return w.op("Or", w.op("And", flag, chosen), w.op("And", w.op("Not", flag), other))


def _slice(w: NodeWriter, node: Node, x: str) -> str:
    axes, *bounds = window(node)
    x = w.slice(x, axes, *bounds) if axes else x
    count = len(flipped := reversed_axes(node))
    return w.slice(x, flipped, [-1] * count, [-ENDLESS] * count, [-1] * count) if count else x


def _update_slice(w: NodeWriter, node: Node, x: str, part: str) -> str:
    axes, starts, ends, steps = window(node)
    if steps == [1] and not reversed_axes(node):
        before, after = w.slice(x, axes, [0], starts), w.slice(x, axes, ends, [ENDLESS])
        return w.op("Concat", before, part, after, axis=axes[0])
    shape = node.output.shape
    places = w.reshape(w.range(sizes.product(shape)), shape)
    flat = (w.reshape(given, (-1,)) for given in (x, _slice(w, node, places), part))
    return w.reshape(w.op("ScatterElements", *flat), shape)


def _gather(w: NodeWriter, node: Node, x: str, *indices: str) -> str:
    if len(indices) == 1:
        return w.op("Gather", x, *indices)
    return w.op("GatherND", x, w.coordinates(indices))


def _scatter(w: NodeWriter, node: Node, x: str, updates: str, *indices: str) -> str:
    if not node.attrs["accumulate"]:
        return w.scatter(node.inputs[0], node.inputs[2:], updates)
    w.since(16)
    return w.op("ScatterND", x, w.coordinates(indices), updates, reduction="add")


def _exact_sum(w: NodeWriter, x: str, rank: int, axes: Sequence[int]) -> str:
    """A sum by `CumSum`, since ONNX Runtime's `ReduceSum` rounds integers to float64."""
    x = w.op("Pad", x, w.integers([0] * rank + [int(axis in axes) for axis in range(rank)]))
    for axis in axes:
        x = w.slice(w.op("CumSum", x, w.size(axis)), [axis], [-1], [ENDLESS])
    return x


def _reduce(w: NodeWriter, node: Node, x: str) -> str:
    kind, axes, dtype = node.op.name.title().replace("_", ""), node.attrs["axes"], node.output.dtype
    source = node.inputs[0].node
    is_count = source and source.op is p.cast and source.inputs[0].dtype is DType.BOOL
    if dtype.is_integer and kind == "ReduceSum" and not is_count:
        return _exact_sum(w, x, node.output.rank, axes)
    if dtype is not DType.BOOL:
        result = w.reduce(kind, x, axes, True)
        if dtype.is_float and kind in ("ReduceMax", "ReduceMin"):  # These may pass over a NaN.
            total = w.reduce("ReduceL1", x, axes, True)
            return w.op("Where", w.op("IsNaN", total), total, result)
        if dtype.is_integer and kind == "ReduceProd":  # It too is computed in float64.
            size = w.op("Abs", w.cast(result, DType.FLOAT64))
            limit = np.float64(min(2**53, np.iinfo(dtype.value).max))
            w.check_none(w.op("GreaterOrEqual", size, limit), "a product of integers is too large")
        return result
    # Counted, since the extreme of no elements is not defined.
    odd = w.cast(x if kind == "ReduceMax" else w.op("Not", x), DType.INT64)
    has_any = w.cast(w.reduce("ReduceSum", odd, axes, True), DType.BOOL)
    return has_any if kind == "ReduceMax" else w.op("Not", has_any)


def _scan(w: NodeWriter, node: Node, whole: Sequence[Size], operands: Sequence[str]) -> str:
    op, dtype, axis = node.op, node.output.dtype, node.attrs["axis"]
    assert isinstance(op, p.Scan)
    outer, w.nodes = w.nodes, []
    state, *elements = params = [next(w.names) for _ in range(1 + len(operands))]
    for step, element in zip(op.steps, elements, strict=True):
        state = w.elementwise(step, TensorType(dtype, ()), state, element)
    shape = [size for at, size in enumerate(whole) if at != axis]
    unknown = [None] * len(shape)  # ONNX Runtime needs the rank, and cannot always infer it.
    ends = [
        [helper.make_tensor_value_info(name, ELEMENT_TYPES[dtype], unknown) for name in names]
        for names in (params, [state, w.op("Identity", state)])
    ]
    body, w.nodes = helper.make_graph(w.nodes, next(w.names), *ends), outer
    start = w.op("Expand", w.number(op.start(dtype), dtype), w.integers(shape))
    axes = {"scan_input_axes": [axis] * len(operands), "scan_output_axes": [axis]}
    count = len(operands)
    return w.several("Scan", 2, start, *operands, body=body, num_scan_inputs=count, **axes)[1]


def _padded_scan(w: NodeWriter, node: Node, *operands: str) -> str:
    """A scan, padded where an axis may be empty. ONNX Runtime fails or dies in an empty one."""
    shape = node.output.shape
    spare = [int(not isinstance(size, int) or size == 0) for size in shape]
    axes = [axis for axis, count in enumerate(spare) if count]
    if not axes:
        return _scan(w, node, shape, operands)
    padded = [w.op("Pad", x, w.integers([0] * len(shape) + spare)) for x in operands]
    states = _scan(w, node, [size + n for size, n in zip(shape, spare, strict=True)], padded)
    return w.slice(states, axes, [0] * len(axes), [-1] * len(axes))


def _ranking(w: NodeWriter, node: Node, x: str) -> str:
    count = w.integers([node.attrs["count"]])
    return w.several("TopK", 2, x, count, largest=int(node.attrs["descending"]))[1]


def _undefined(w: NodeWriter, node: Node) -> str:
    if node.binds or isinstance(node.output.type, ListType):
        return w.placeholder(node.output.type)
    return w.op("Expand", w.number(0, node.output.dtype), w.integers(node.output.shape))


def _join(w: NodeWriter, node: Node, items: str) -> str:
    return w.op("ConcatFromSequence", items, axis=node.attrs["axis"], new_axis=node.attrs["stack"])


PRIMITIVES: dict[Any, Callable[..., str]] = {
    p.constant: lambda w, node: w.constant(node.attrs["value"]),
    p.iota: lambda w, node: w.range(node.attrs["size"]),
    p.cast: lambda w, node, x: w.cast(x, node.output.dtype),
    p.select: _select,
    p.reshape: _reshape,
    p.transpose: lambda w, node, x: w.transpose(x, node.attrs["order"]),
    p.broadcast: _broadcast,
    p.strided_slice: _slice,
    p.update_slice: _update_slice,
    p.concat: lambda w, node, *parts: w.op("Concat", *parts, axis=node.attrs["axis"]),
    **dict.fromkeys([p.detach, p.contiguous], lambda w, node, x: x),
    p.running_sum: lambda w, node, x: w.op("CumSum", x, w.size(node.attrs["axis"])),
    **dict.fromkeys([p.running_prod, p.recurrence], _padded_scan),
    p.argsort: _ranking,
    p.nonzero: lambda w, node, flags: w.squeeze(w.op("NonZero", flags), 0),
    p.gather: _gather,
    p.scatter: _scatter,
    **dict.fromkeys([p.reduce_sum, p.reduce_prod, p.reduce_max, p.reduce_min], _reduce),
    p.matmul: lambda w, node, a, b: w.op("MatMul", a, b),
    **dict.fromkeys([p.undefined, p.empty_list], _undefined),
    p.list_append: lambda w, node, items, item: w.op("SequenceInsert", items, item),
    p.list_length: lambda w, node, items: w.op("SequenceLength", items),
    p.list_item: lambda w, node, items, position: w.op("SequenceAt", items, position),
    p.list_join: _join,
}
