"""The gradient of a call with integers on the tape, in primitives where those give eager's.

Eager computes such a gradient in the integer dtype, so a cast back to a float truncates it.
"""

from collections.abc import Sequence
from functools import reduce

from oarlock.graph import DType, Node, Value, current_builder
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall
from oarlock.ops.formulas import expand

_MOVEMENTS = (p.cast, p.reshape, p.transpose, p.strided_slice, p.concat)
_EXACT = (
    *(*_MOVEMENTS, p.broadcast, p.gather, p.select, p.reduce_sum),
    *(p.add, p.subtract, p.multiply, p.negate, p.absolute),
)
_BARRIERS = (p.detach, p.less, p.less_equal, p.equal)


def pull_back(
    call: PaddleCall, inputs: Sequence[Value], grad: Value, wanted: Sequence[int]
) -> list[Value] | None:
    """The gradients of the inputs at `wanted` of a call with one result. None if it declines."""
    inputs = [p.reshape.emit(x, shape=x.shape) for x in inputs]  # One value may be given twice.
    expansion = expand(call, inputs)
    if expansion is None or [x.type for x in expansion[1]] != [grad.type]:
        return None
    nodes, (output,) = expansion
    active = {inputs[i] for i in wanted}
    for node in nodes:
        if _positions(node, active):
            if node.op not in (_MOVEMENTS if node.outputs[0].dtype is DType.BOOL else _EXACT):
                return None
            active.add(node.output)
    if output not in active:
        return None
    current_builder().block.nodes += nodes
    terms = {output: [grad]}
    for node in reversed(nodes):
        if (positions := _positions(node, active)) and node.output in terms:
            assert isinstance(node.op, p.Primitive)
            total = reduce(p.add, terms[node.output])
            for i in positions:
                terms.setdefault(node.inputs[i], []).append(node.op.pull_back(node, total, i))
    return [reduce(p.add, terms.get(inputs[i]) or [p.zeros(inputs[i].type)]) for i in wanted]


def _positions(node: Node, active: set[Value]) -> list[int]:
    """The positions of the operands that get a gradient."""
    if node.op in _BARRIERS:
        return []
    count = 1 if node.op is p.gather else len(node.inputs)
    return [i for i in range(node.op is p.select, count) if node.inputs[i] in active]
