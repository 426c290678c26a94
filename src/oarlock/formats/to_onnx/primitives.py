"""The ONNX forms of the primitives that are not elementwise."""

from collections.abc import Callable
from typing import Any

from oarlock.formats.export.shapes import added_axes, reshape_request, reversed_axes, window
from oarlock.formats.files.program import ENDLESS
from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.formats.to_onnx.sequences import FORMS as SEQUENCE_FORMS
from oarlock.graph import DType, ListType, Node, sizes
from oarlock.ops import primitives as p


def _reshape(w: NodeWriter, node: Node, x: str) -> str:
    before, after = node.inputs[0].shape, node.output.shape
    if axes := added_axes(before, after):
        return w.unsqueeze(x, *axes)
    if axes := added_axes(after, before):
        return w.squeeze(x, *axes)
    request = reshape_request(before, after)
    is_literal = request == list(after) and w.opset >= 14
    may_be_empty = any(sizes.bounds(size)[0] < 1 for size in before)
    return w.op("Reshape", x, w.integers(request), allowzero=(is_literal and may_be_empty) or None)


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
    shape, line = w.op("Shape", x), w.integers([-1])
    places = w.op("Reshape", w.op("Range", w.size(0), w.op("Size", x), w.size(1)), shape)
    flat = (w.op("Reshape", own, line) for own in (x, _slice(w, node, places), part))
    return w.op("Reshape", w.op("ScatterElements", *flat), shape)


def _gather(w: NodeWriter, node: Node, x: str, *indices: str) -> str:
    if len(indices) == 1:
        return w.op("Gather", x, *indices)
    return w.op("GatherND", x, w.coordinates(indices))


def _scatter(w: NodeWriter, node: Node, x: str, updates: str, *indices: str) -> str:
    adds = node.attrs["accumulate"]
    w.since(16 if adds else 0)
    return w.op("ScatterND", x, w.coordinates(indices), updates, reduction="add" if adds else None)


def _reduce(w: NodeWriter, node: Node, x: str) -> str:
    kind, axes = node.op.name.title().replace("_", ""), node.attrs["axes"]
    if node.output.dtype is not DType.BOOL:
        return w.reduce(kind, x, axes, True)
    # Counted, since the extreme of no elements is not defined.
    odd = w.cast(x if kind == "ReduceMax" else w.op("Not", x), DType.INT64)
    has_any = w.cast(w.reduce("ReduceSum", odd, axes, True), DType.BOOL)
    return has_any if kind == "ReduceMax" else w.op("Not", has_any)


def _undefined(w: NodeWriter, node: Node) -> str:
    if node.binds or isinstance(node.output.type, ListType):
        return w.placeholder(node.output.type)
    return w.op("Expand", w.number(0, node.output.dtype), w.integers(node.output.shape))


def _join(w: NodeWriter, node: Node, items: str) -> str:
    return w.op("ConcatFromSequence", items, axis=node.attrs["axis"], new_axis=node.attrs["stack"])


PRIMITIVES: dict[Any, Callable[..., str]] = {
    p.constant: lambda w, node: w.constant(node.attrs["value"]),
    p.iota: lambda w, node: w.op("Range", w.size(0), w.size(node.attrs["size"]), w.size(1)),
    p.cast: lambda w, node, x: w.cast(x, node.output.dtype),
    p.select: _select,
    p.reshape: _reshape,
    p.transpose: lambda w, node, x: w.transpose(x, node.attrs["order"]),
    p.broadcast: _broadcast,
    p.strided_slice: _slice,
    p.update_slice: _update_slice,
    p.concat: lambda w, node, *parts: w.op("Concat", *parts, axis=node.attrs["axis"]),
    **dict.fromkeys([p.detach, p.contiguous], lambda w, node, x: x),
    **SEQUENCE_FORMS,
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
