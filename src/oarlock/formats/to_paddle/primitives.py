"""The forms in a Paddle program of the primitives that are not elementwise."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.formats.export.emitter import INT
from oarlock.formats.export.shapes import added_axes, reshape_request, reversed_axes, window
from oarlock.formats.files.program import Var
from oarlock.formats.to_paddle.ops import Detached, OpWriter, is_exact, var_of
from oarlock.graph import DType, ListType, Node, TensorType, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.idioms import replaced


def _reshape(w: OpWriter, node: Node, x: Var) -> Var:
    source, type = node.inputs[0], node.output.type
    before, after = source.shape, node.output.shape
    is_fixed = all(isinstance(size, int) for size in after)  # An empty one may have free sizes.
    if is_fixed and source.node and source.node.op is p.constant:
        return w.constant(source.node.attrs["value"].reshape(after))
    request = reshape_request(before, after)
    if not all(isinstance(size, int) for size in request):
        if axes := added_axes(before, after):
            return w.op("unsqueeze", type, x, axes)
        if axes := added_axes(after, before):
            return w.op("squeeze", type, x, axes)
    return w.op("reshape", type, x, request)


def _broadcast(w: OpWriter, node: Node, x: Var) -> Var:
    source, result = node.inputs[0], var_of(node.output.type)
    pairs = list(zip(source.shape, node.output.shape, strict=True))
    if all(old != 1 or new == 1 for old, new in pairs):
        return x
    while source.node and source.node.op is p.reshape:
        source = source.node.inputs[0]
    if source.node and source.node.op is p.constant and not source.dtype.is_complex:
        value = source.node.attrs["value"]
        if value.size == 1 and is_exact(value):
            return w.filled(result, value.item(), node.output.shape)
    return w.op("expand", result, x, [new if old == 1 else -1 for old, new in pairs])


def _slice(w: OpWriter, node: Node, x: Var) -> Var:
    axes, starts, ends, steps = window(node)
    type = node.output.type
    if set(steps) == {1}:
        x = w.op("slice", type, x, axes, starts, ends, [1] * len(axes), [])
    elif axes:
        x = w.op("strided_slice", type, x, axes, starts, ends, steps)
    return w.op("flip", type, x, reversed_axes(node)) if reversed_axes(node) else x


def _update_slice(w: OpWriter, node: Node, x: Var, part: Var) -> Var:
    """`set_value`, which takes an empty window only with a value that has elements."""
    axes, starts, ends, steps = window(node)
    source = node.inputs[1]
    while axes and source.node and source.node.op is p.broadcast:
        source = source.node.inputs[0]
        part = w.handles[source]
    if reversed_axes(node):
        part = w.op("flip", source.type, part, reversed_axes(node))
    if not axes:
        return part
    if hollow := [axis for axis in axes if sizes.bounds(source.shape[axis])[0] < 1]:
        lengths = [sizes.maximum(source.shape[axis], 1) for axis in hollow]
        like = Var(part.dtype, tuple(-1 if i in hollow else n for i, n in enumerate(part.shape)))
        part = w.cropped(w.padded(part, hollow), hollow, like, lengths)
    type = node.output.type
    return w.op("set_value_with_tensor", type, x, part, starts, ends, steps, axes, [], [])


def _coordinates(w: OpWriter, indices: Sequence[Var]) -> Var:
    shape = indices[0].shape
    return w.op("stack", Var(DType.INT64, (*shape, len(indices))), list(indices), len(shape))


def _gather(w: OpWriter, node: Node, x: Var, *indices: Var) -> Var:
    if len(indices) == 1 and len(indices[0].shape) <= 1:
        return w.op("gather", node.output.type, x, indices[0], 0)
    return w.op("gather_nd", node.output.type, x, _coordinates(w, indices))


def _scatter(w: OpWriter, node: Node, x: Var, updates: Var, *indices: Var) -> Var:
    if not indices[0].shape:
        indices = tuple(w.op("reshape", Var(DType.INT64, (1,)), index, [1]) for index in indices)
    return w.op("index_put", node.output.type, x, list(indices), updates, node.attrs["accumulate"])


def _reduce(w: OpWriter, node: Node, x: Var) -> Var:
    name, axes = node.op.name.removeprefix("reduce_"), list(node.attrs["axes"])
    if x.dtype is DType.BOOL:
        name = "any" if name == "max" else "all"
    if name in ("max", "min"):
        x = _with_identity(w, node, x)
    options = {"sum": (x.dtype, True), "prod": (True, False)}.get(name, (True,))
    return w.op(name, node.output.type, x, axes, *options)


def _with_identity(w: OpWriter, node: Node, x: Var) -> Var:
    """Paddle's `max` and `min` refuse an empty axis, so one that may be gets a neutral element."""
    assert isinstance(node.op, p.Reduce)
    shape, dtype = node.inputs[0].shape, node.output.dtype
    for axis in node.attrs["axes"]:
        if sizes.bounds(shape[axis])[0] < 1:
            single, shape = (replaced(shape, axis, size) for size in (1, shape[axis] + 1))
            identity = w.constant(np.full([1] * len(shape), node.op.identity(dtype), dtype.value))
            neutral = w.op("expand", TensorType(dtype, single), identity, single)
            x = w.op("concat", TensorType(dtype, shape), [x, neutral], axis)
    return x


def _iota(w: OpWriter, node: Node) -> Var:
    bounds = (w.integers([size]) for size in (0, node.attrs["size"], 1))
    return w.op("arange", node.output.type, *bounds, DType.INT64)


def _select(w: OpWriter, node: Node, flag: Var, chosen: Var, other: Var) -> Var:
    return w.op("where", node.output.type, flag, chosen, other)


def _detach(w: OpWriter, node: Node, x: Var) -> Var:
    return x if x.stop_gradient else Detached(x.dtype, x.shape, source=x)


def _undefined(w: OpWriter, node: Node) -> Var:
    if node.binds or isinstance(node.output.type, ListType):
        return w.placeholder(node.output.type)
    return w.filled(var_of(node.output.type), 0, node.output.shape)


def _length(w: OpWriter, items: Var) -> Var:
    return w.add("array_length", [items], [Var(DType.INT64, (1,))]).outputs[0]


def _append(w: OpWriter, node: Node, items: Var, item: Var) -> Var:
    items = w.copy(items) if node in w.shared_lists else items
    operands = [items, w.cast(item, items.dtype), _length(w, items)]
    return w.add("array_write_", operands, [var_of(node.output.type)]).outputs[0]


def _item(w: OpWriter, node: Node, items: Var, position: Var) -> Var:
    position = w.op("reshape", Var(DType.INT64, (1,)), position, [1])
    item = Var(items.dtype, var_of(node.output.type).shape)
    return w.cast(w.add("array_read", [items, position], [item]).outputs[0], node.output.dtype)


def _join(w: OpWriter, node: Node, items: Var) -> Var:
    outputs = [Var(items.dtype, var_of(node.output.type).shape), Var(DType.INT32, (-1,))]
    axis, stack = ("i32", node.attrs["axis"]), ("bool", node.attrs["stack"])
    w.add("array_to_tensor", [items], outputs, axis=axis, use_stack=stack)
    return w.cast(outputs[0], node.output.dtype)


PRIMITIVES: dict[Any, Callable[..., Var]] = {
    p.constant: lambda w, node: w.constant(np.asarray(node.attrs["value"])),
    p.iota: _iota,
    p.cast: lambda w, node, x: w.op("cast", node.output.type, x, node.output.dtype),
    p.select: _select,
    p.reshape: _reshape,
    p.transpose: lambda w, node, x: w.op("transpose", node.output.type, x, node.attrs["order"]),
    p.broadcast: _broadcast,
    p.strided_slice: _slice,
    p.update_slice: _update_slice,
    p.concat: lambda w, node, *parts: w.op("concat", node.output.type, parts, node.attrs["axis"]),
    p.detach: _detach,
    p.gather: _gather,
    p.scatter: _scatter,
    **dict.fromkeys([p.reduce_sum, p.reduce_prod, p.reduce_max, p.reduce_min], _reduce),
    p.matmul: lambda w, node, a, b: w.op("matmul", node.output.type, a, b),
    p.undefined: _undefined,
    p.empty_list: _undefined,
    p.list_append: _append,
    p.list_length: lambda w, node, items: w.op("reshape", INT, _length(w, items), []),
    p.list_item: _item,
    p.list_join: _join,
}
