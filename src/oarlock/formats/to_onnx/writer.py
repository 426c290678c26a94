"""Writes the calls, branches and loops of a graph as ONNX nodes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from oarlock.formats.export.binding import bound
from oarlock.formats.export.emitter import FLAG, INT
from oarlock.formats.export.preparing import Traced
from oarlock.formats.to_onnx import boxes, pooling, recurrent, resizing  # noqa: F401 - For rules.
from oarlock.formats.to_onnx.nodes import ELEMENT_TYPES, NodeWriter
from oarlock.formats.to_onnx.primitives import PRIMITIVES
from oarlock.formats.to_onnx.rules import RULES
from oarlock.graph import Block, ListType, Node, Size, Type
from oarlock.ops.calls import called_name
from oarlock.ops.registry import Declined, with_options

_MOST_AXES = 32


def has_form(node: Node, traced: Traced, opset: int) -> bool:
    """Whether a rule covers the call, found by trying it on a writer that is thrown away."""
    try:
        _DryRunWriter(traced, opset).call(node)
    except Declined:
        return False
    return True


def _inner(name: str, type: Type) -> Any:
    """A parameter or a result of a block."""
    shape = [size if isinstance(size, int) else None for size in type.shape]
    if isinstance(type, ListType):
        return helper.make_tensor_sequence_value_info(name, ELEMENT_TYPES[type.dtype], None)
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[type.dtype], shape)


class OnnxWriter(NodeWriter):
    primitives = PRIMITIVES

    def why_declined(self, node: Node) -> str:
        name = called_name(node) or node.op.name
        how = " with these arguments" if name in RULES else ""
        return f"`{name}`{how} has no form in ONNX opset {self.opset}"

    def _emit(self, node: Node) -> None:
        self.location = node.location
        super()._emit(node)

    def call(self, node: Node) -> list[str]:
        binding = bound(node)
        if binding is None or binding.signature.name not in RULES:
            raise Declined
        rule, named = RULES[binding.signature.name], binding.arguments
        made = rule(*with_options(rule, [self, node, *named.values()], ["w", "node", *named]))
        results = dict(enumerate([made] if isinstance(made, str) else made))
        names = [results.get(position) for position in binding.results]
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
        """A block as a graph. Its results must be its own values, and it needs at least one."""
        results = [self.op("Identity", name) for name in self.block(block) or [self.size(0)]]
        outputs = [_inner(*pair) for pair in zip(results, types or [INT], strict=True)]
        return helper.make_graph(self._with_local_vectors(), next(self.names), params, outputs)

    def _with_local_vectors(self) -> list[Any]:
        """The nodes, after copies of their constant axes and shapes.

        ONNX's shape inference sees no constant of an outer graph, and may then reject the file.
        """
        read = {name for node in self.nodes for name in node.input}
        names, copies = {}, []
        for name, array in self.constants.values():
            if (
                name in read
                and array.dtype == "int64"
                and array.ndim == 1
                and len(array) <= _MOST_AXES
            ):
                names[name] = next(self.names)
                value = numpy_helper.from_array(array)
                copies.append(helper.make_node("Constant", [], [names[name]], value=value))
        for node in self.nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
        return copies + self.nodes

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


class _DryRunWriter(OnnxWriter):
    def __init__(self, traced: Traced, opset: int) -> None:
        super().__init__(traced, opset)
        self.handles = defaultdict(lambda: "any")

    def size(self, size: Size) -> str:
        return "any"
