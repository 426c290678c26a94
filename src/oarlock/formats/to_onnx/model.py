"""Writes a graph as an ONNX model."""

import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from oarlock.formats.atomic import Replacement
from oarlock.formats.errors import not_exportable
from oarlock.formats.export.preparing import Traced, prepared
from oarlock.formats.to_onnx.nodes import ELEMENT_TYPES
from oarlock.formats.to_onnx.writer import OnnxWriter, has_form
from oarlock.graph import Type, sizes
from oarlock.host import files as host

OLDEST_OPSET = 13
MOST_INLINE_BYTES = 2**31 - 2**27  # One message of Protocol Buffers holds under 2 GiB.
_ALIGNMENT = 4096


def write_onnx(traced: Traced, path: Path, opset: int) -> None:
    """Writes the model. Weights that it cannot hold go beside it, with `.data` after its name."""
    newest = onnx.defs.onnx_opset_version()
    if type(opset) is not int or not OLDEST_OPSET <= opset <= newest:
        raise ValueError(f"opset_version must be from {OLDEST_OPSET} to {newest}, not {opset!r}")
    model, weights = _model(traced, opset)
    with Replacement(path.parent, path.name) as files:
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
    graph = prepared(traced, lambda node: has_form(node, traced, opset))
    writer, params = OnnxWriter(traced, opset), graph.body.params
    positions = traced.inputs | {name: position for name, (position, _) in traced.weights.items()}
    blocks = [graph.body, *(block for node in graph.body.walk() for block in node.blocks)]
    for block in blocks:
        writer.read.update(block.results, *(node.inputs for node in block.nodes))
    for name, position in positions.items():
        writer.define(params[position], name)
    for name, result in zip(traced.outputs, writer.body(graph), strict=True):
        writer.nodes.append(helper.make_node("Identity", [result], [name]))
    needed = {*traced.outputs, *writer.checks}
    _remove_dead_nodes(writer.nodes, needed)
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
    used = {name: pair for name, pair in traced.weights.items() if name in needed}
    _refuse_if_invalid(
        model, [described(n, params[at].type) for n, (at, _) in used.items()], writer
    )
    weights = []
    for name, (position, tensor) in used.items():
        kind = ELEMENT_TYPES[params[position].dtype]
        proto = model.graph.initializer.add(name=name, data_type=kind, dims=list(tensor.shape))
        weights.append((proto, tensor))
    return model, weights


def _refuse_if_invalid(model: Any, weights: list[Any], writer: OnnxWriter) -> None:
    """Runs ONNX's own inference, which knows the dtypes and arguments that each opset takes."""
    count = len(model.graph.input)
    model.graph.input.extend(weights)  # They have no contents yet.
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        first = str(error).strip().splitlines()[0]
        names = re.findall(r"node name: (\w+)", first)
        reason = f"this has no form in ONNX opset {writer.opset}: {first.rpartition('] ')[2]}"
        raise not_exportable(reason, writer.locations.get(names[-1]) if names else None) from None
    del model.graph.input[count:]


def _remove_dead_nodes(nodes: Any, needed: set[str]) -> None:
    """Removes the nodes that nothing needs, and adds to `needed` what the others read."""
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        blocks = [attr.g for attr in node.attribute if attr.HasField("g")]
        if blocks or needed.intersection(node.output):
            needed.update(node.input)
            for block in blocks:
                needed.update(output.name for output in block.output)
                _remove_dead_nodes(block.node, needed)
        else:
            del nodes[position]
