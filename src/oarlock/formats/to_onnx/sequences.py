"""The ONNX forms of the primitives that walk along an axis."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import helper

from oarlock.formats.to_onnx.nodes import ELEMENT_TYPES, NodeWriter
from oarlock.graph import Node, TensorType
from oarlock.graph.sizes import Size
from oarlock.ops import primitives as p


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


FORMS: dict[Any, Callable[..., str]] = {
    p.running_sum: lambda w, node, x: w.op("CumSum", x, w.size(node.attrs["axis"])),
    **dict.fromkeys([p.running_prod, p.recurrence], _padded_scan),
    p.argsort: _ranking,
    p.nonzero: lambda w, node, flags: w.squeeze(w.op("NonZero", flags), 0),
}
