"""Writes a graph as an ONNX model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from oarlock.formats import onnx_boxes, onnx_images  # noqa: F401 - They register their rules.
from oarlock.formats.atomic import Replacement
from oarlock.formats.binding import bound
from oarlock.formats.emitter import FLAG, INT, added_axes, reshape_request, reversed_axes, window
from oarlock.formats.errors import not_exportable
from oarlock.formats.onnx_graph import ELEMENT_TYPES, NodeWriter
from oarlock.formats.onnx_kernels import RULES
from oarlock.formats.onnx_sequences import FORMS as SEQUENCE_FORMS
from oarlock.formats.preparing import Traced, prepared
from oarlock.formats.spelling import ENDLESS
from oarlock.graph import Block, DType, ListType, Node, Size, Type, sizes
from oarlock.host import weights as host
from oarlock.ops import primitives as p
from oarlock.ops.calls import call
from oarlock.ops.formula_table import Declined

OLDEST_OPSET = 13
MOST_INLINE_BYTES = 2**31 - 2**27  # One message of Protocol Buffers holds under 2 GiB.
_ALIGNMENT = 4096


def write_onnx(traced: Traced, path: Path, opset: int) -> None:
    """Weights that the file cannot hold go beside it, with `.data` added to its name."""
    newest = onnx.defs.onnx_opset_version()
    if type(opset) is not int or not OLDEST_OPSET <= opset <= newest:
        raise ValueError(f"opset_version must be from {OLDEST_OPSET} to {newest}, not {opset!r}")
    model, weights = _model(traced, opset)
    with Replacement(path.parent) as files:
        is_large = sum(len(_bytes(tensor)) for _, tensor in weights) > MOST_INLINE_BYTES
        if is_large:
            files.write(f"{path.name}.data", _external(weights, f"{path.name}.data"))
        for described, tensor in [] if is_large else weights:
            described.raw_data = bytes(_bytes(tensor))
        files.write(path.name, [model.SerializeToString()])
        files.commit()


def _bytes(tensor: Any) -> memoryview:
    return host.bytes_of(host.dense_on_cpu(tensor))


def _external(weights: list[tuple[Any, Any]], name: str) -> Iterator[bytes | memoryview]:
    offset = 0
    for described, tensor in weights:
        memory = _bytes(tensor)
        described.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", name), ("offset", offset), ("length", len(memory))):
            described.external_data.add(key=key, value=str(value))
        yield from (memory, padding := bytes(-len(memory) % _ALIGNMENT))
        offset += len(memory) + len(padding)


def _model(traced: Traced, opset: int) -> tuple[Any, list[tuple[Any, Any]]]:
    """The model, and each of its initializers that is still to be filled, with its tensor."""
    for name in traced.states:
        place = traced.graph.body.results[len(traced.outputs)].node
        variable = traced.graph.body.params[traced.weights[name][0]].name or name
        reason = f"`{variable}` is changed for the next call, and an ONNX model keeps no state"
        raise not_exportable(reason, place.location if place else None)
    graph = prepared(traced, lambda node: _has_form(node, traced, opset))
    writer, params = _Writer(traced, opset), graph.body.params
    positions = traced.inputs | {name: position for name, (position, _) in traced.weights.items()}
    blocks = [graph.body, *(block for node in graph.body.walk() for block in node.blocks)]
    for block in blocks:
        writer.read.update(block.results, *(node.inputs for node in block.nodes))
    for name, position in positions.items():
        writer.define(params[position], name)
    for name, result in zip(traced.outputs, writer.body(graph), strict=True):
        writer.nodes.append(helper.make_node("Identity", [result], [name]))
    needed = {*traced.outputs, *writer.checks}
    _sweep(writer.nodes, needed)
    axes = {symbol: f"{name}_{axis}" for symbol, (name, axis) in writer.size_names.items()}

    def described(name: str, type: Type) -> Any:
        def label(axis: int, size: Any) -> int | str:
            if sizes.symbols_in(size) <= axes.keys():
                return size if isinstance(size, int) else sizes.format_size(size, axes.__getitem__)
            return f"{name}_{axis}"

        shape = [label(axis, size) for axis, size in enumerate(type.shape)]
        return helper.make_tensor_value_info(name, ELEMENT_TYPES[type.dtype], shape)

    main = helper.make_graph(
        writer.nodes,
        graph.name,
        [described(name, params[position].type) for name, position in traced.inputs.items()],
        [described(n, x.type) for n, x in zip(traced.outputs, graph.body.results, strict=True)],
        [
            numpy_helper.from_array(x, name)
            for name, x in writer.constants.values()
            if name in needed
        ],
    )
    model = helper.make_model_gen_version(
        main,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="oarlock",
        producer_version=version("oarlock"),
    )
    weights = []
    for name, (position, tensor) in traced.weights.items():
        if name in needed:
            kind = ELEMENT_TYPES[params[position].dtype]
            own = model.graph.initializer.add(name=name, data_type=kind, dims=list(tensor.shape))
            weights.append((own, tensor))
    return model, weights


def _sweep(nodes: Any, needed: set[str]) -> None:
    """Removes the nodes that nothing needs, and adds to `needed` what the others read."""
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        blocks = [own.g for own in node.attribute if own.HasField("g")]
        if blocks or needed.intersection(node.output):
            needed.update(node.input)
            for block in blocks:
                needed.update(output.name for output in block.output)
                _sweep(block.node, needed)
        else:
            del nodes[position]


def _has_form(node: Node, traced: Traced, opset: int) -> bool:
    """Whether a rule covers the call, found by trying it on a writer that is thrown away."""
    try:
        _Rehearsal(traced, opset).call(node)
    except Declined:
        return False
    return True


def _inner(name: str, type: Type) -> Any:
    """A parameter or a result of a block."""
    shape = [size if isinstance(size, int) else None for size in type.shape]
    if isinstance(type, ListType):
        return helper.make_tensor_sequence_value_info(name, ELEMENT_TYPES[type.dtype], None)
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[type.dtype], shape)


class _Writer(NodeWriter):
    def translate(self, node: Node) -> Sequence[str]:
        if node.op is call:
            return self.call(node)
        if node.op is p.branch:
            return self.branch(node)
        if node.op is p.loop:
            return self.loop(node)
        if node.op not in _PRIMITIVES:
            raise Declined
        return [_PRIMITIVES[node.op](self, node, *(self.handles[x] for x in node.inputs))]

    def emit(self, node: Node) -> None:
        try:
            super().emit(node)
        except Declined:
            name = node.attrs["kernel"].name if node.op is call else node.op.name
            how = " with these arguments" if name in RULES else ""
            reason = f"`{name}`{how} has no form in ONNX opset {self.opset}"
            raise not_exportable(reason, node.location) from None

    def call(self, node: Node) -> list[str]:
        found = bound(node)
        if found is None or found.signature.name not in RULES:
            raise Declined
        made = RULES[found.signature.name](self, node, *found.arguments.values())
        results = dict(enumerate([made] if isinstance(made, str) else made))
        names = [results.get(position) for position in found.results]
        if any(
            name is None and x in self.read for name, x in zip(names, node.outputs, strict=True)
        ):
            raise Declined
        return [name or "" for name in names]

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer, self.nodes = self.nodes, []
        with self.scope():
            yield
        self.nodes = outer

    def subgraph(self, block: Block, params: list[Any], types: list[Type]) -> Any:
        """Its results must be its own values, and a block that only checks must have one too."""
        results = [self.op("Identity", name) for name in self.block(block) or [self.size(0)]]
        outputs = [_inner(*pair) for pair in zip(results, types or [INT], strict=True)]
        return helper.make_graph(self.nodes, next(self.names), params, outputs)

    def branch(self, node: Node) -> list[str]:
        arms, types = [], [value.type for value in node.outputs]
        for block in node.blocks:
            with self.nested():
                arms.append(self.subgraph(block, [], types))
        count = max(len(types), 1)
        outputs = self.several(
            "If", count, node.inputs[0], then_branch=arms[0], else_branch=arms[1]
        )
        return outputs[: len(types)]

    def loop(self, node: Node) -> list[str]:
        (block,) = node.blocks
        extra = [value.type for value in node.outputs[len(block.params) :]]
        types = [*(value.type for value in block.params), *extra]
        starts = [*node.inputs, *map(self.placeholder, extra)]
        names = [next(self.names) for _ in range(2 + len(types))]
        with self.nested():
            for value, name in zip(block.params, names[2:], strict=False):
                self.define(value, name)
            params = [_inner(*pair) for pair in zip(names, [INT, FLAG, *types], strict=True)]
            body = self.subgraph(block, params, [FLAG, *types])
        return self.several("Loop", len(types), None, np.bool_(True), *starts, body=body)

    def placeholder(self, type: Type) -> str:
        """A value of the type that nothing reads."""
        if isinstance(type, ListType):
            self.since(14)
            return self.op("SequenceEmpty", dtype=ELEMENT_TYPES[type.dtype])
        shape = [size if isinstance(size, int) else 1 for size in type.shape]
        return self.op("Expand", self.number(0, type.dtype), self.integers(shape))


class _Rehearsal(_Writer):
    def __init__(self, traced: Traced, opset: int) -> None:
        super().__init__(traced, opset)
        self.handles = defaultdict(lambda: "any")

    def size(self, size: Size) -> str:
        return "any"


def _reshape(w: _Writer, node: Node, x: str) -> str:
    before, after = node.inputs[0].shape, node.output.shape
    if axes := added_axes(before, after):
        return w.unsqueeze(x, *axes)
    if axes := added_axes(after, before):
        return w.squeeze(x, *axes)
    request = reshape_request(before, after)
    is_literal = request == list(after) and w.opset >= 14
    may_be_empty = any(sizes.bounds(size)[0] < 1 for size in before)
    return w.op("Reshape", x, w.integers(request), allowzero=(is_literal and may_be_empty) or None)


def _broadcast(w: _Writer, node: Node, x: str) -> str:
    pairs = zip(node.inputs[0].shape, node.output.shape, strict=True)
    shape = [new if old == 1 else 1 for old, new in pairs]
    return x if all(size == 1 for size in shape) else w.op("Expand", x, w.integers(shape))


def _select(w: _Writer, node: Node, flag: str, chosen: str, other: str) -> str:
    if node.output.dtype is not DType.BOOL:
        return w.op("Where", flag, chosen, other)
    return w.op("Or", w.op("And", flag, chosen), w.op("And", w.op("Not", flag), other))


def _slice(w: _Writer, node: Node, x: str) -> str:
    axes, *bounds = window(node)
    x = w.slice(x, axes, *bounds) if axes else x
    count = len(flipped := reversed_axes(node))
    return w.slice(x, flipped, [-1] * count, [-ENDLESS] * count, [-1] * count) if count else x


def _update_slice(w: _Writer, node: Node, x: str, part: str) -> str:
    axes, starts, ends, steps = window(node)
    if steps == [1] and not reversed_axes(node):
        before, after = w.slice(x, axes, [0], starts), w.slice(x, axes, ends, [ENDLESS])
        return w.op("Concat", before, part, after, axis=axes[0])
    shape, line = w.op("Shape", x), w.integers([-1])
    places = w.op("Reshape", w.op("Range", w.size(0), w.op("Size", x), w.size(1)), shape)
    flat = (w.op("Reshape", own, line) for own in (x, _slice(w, node, places), part))
    return w.op("Reshape", w.op("ScatterElements", *flat), shape)


def _gather(w: _Writer, node: Node, x: str, *indices: str) -> str:
    if len(indices) == 1:
        return w.op("Gather", x, *indices)
    return w.op("GatherND", x, w.coordinates(indices))


def _scatter(w: _Writer, node: Node, x: str, updates: str, *indices: str) -> str:
    adds = node.attrs["accumulate"]
    w.since(16 if adds else 0)
    return w.op("ScatterND", x, w.coordinates(indices), updates, reduction="add" if adds else None)


def _reduce(w: _Writer, node: Node, x: str) -> str:
    kind, axes = node.op.name.title().replace("_", ""), node.attrs["axes"]
    if node.output.dtype is not DType.BOOL:
        return w.reduce(kind, x, axes, True)
    # Counted, since the extreme of no elements is not defined.
    odd = w.cast(x if kind == "ReduceMax" else w.op("Not", x), DType.INT64)
    has_any = w.cast(w.reduce("ReduceSum", odd, axes, True), DType.BOOL)
    return has_any if kind == "ReduceMax" else w.op("Not", has_any)


def _undefined(w: _Writer, node: Node) -> str:
    if node.binds or isinstance(node.output.type, ListType):
        return w.placeholder(node.output.type)
    return w.op("Expand", w.number(0, node.output.dtype), w.integers(node.output.shape))


def _join(w: _Writer, node: Node, items: str) -> str:
    return w.op("ConcatFromSequence", items, axis=node.attrs["axis"], new_axis=node.attrs["stack"])


_PRIMITIVES: dict[Any, Callable[..., str]] = {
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
