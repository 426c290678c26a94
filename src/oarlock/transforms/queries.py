"""What several passes ask of a node or a value."""

from collections.abc import Iterable
from typing import Any

from oarlock.graph import Block, Node, Op, Value, sizes
from oarlock.graph.reachability import reachable
from oarlock.ops import primitives as p

VIEWS = (
    *(p.reshape, p.transpose, p.broadcast, p.strided_slice, p.detach),
    *(p.windows, p.contiguous, p.unpack_bits),
)

_SHALLOW = 256  # The most terms in the sum for one score of attention.


def made_by(value: Value, op: Op) -> Node | None:
    """The node that gives the value, if it is of this op."""
    return value.node if value.node is not None and value.node.op is op else None


def is_control(node: Node) -> bool:
    return node.op is p.branch or node.op is p.loop


def is_shallow_product(node: Node) -> bool:
    """Whether it is a matrix product that costs little for its size, as attention's scores do."""
    if node.op is not p.matmul:
        return False
    *batch, rows, columns = node.output.shape
    depth, *sides = (sizes.bounds(n)[1] for n in (node.inputs[0].shape[-1], rows, columns))
    # A product with a matrix of weights has been flattened to two axes.
    has_weights = not batch and rows != columns
    return depth <= min(_SHALLOW, *sides) and not has_weights


def yielded_values(node: Node, block: Block) -> list[Value]:
    """The results of a block of a branch or a loop that become the node's outputs."""
    return block.results[1:] if node.op is p.loop else block.results


def reads(node: Node) -> list[Value]:
    """The node's inputs, and the values from around it that its blocks use."""
    return list(dict.fromkeys([*node.inputs, *(x for b in node.blocks for x in free_values(b))]))


def free_values(block: Block) -> list[Value]:
    local = {*block.params, *(value for node in block.nodes for value in node.outputs)}
    used = [*(value for node in block.nodes for value in reads(node)), *block.results]
    return [value for value in dict.fromkeys(used) if value not in local]


def viewed(value: Value) -> Value:
    """What the value is a view of, or else the value itself."""
    while value.node is not None and value.node.op in VIEWS:
        value = value.node.inputs[0]
    return value


def before_broadcast(value: Value) -> Value:
    """The value with size 1 on the axes that only repeat."""
    node = made_by(value, p.broadcast)
    if node is None:
        return value
    source = node.inputs[0]
    is_plain = all(a in (1, b) for a, b in zip(source.shape, value.shape, strict=True))
    return source if is_plain else value


def uniform_value(value: Value) -> Any:
    """The one number that fills the value, if it is a constant of that kind."""
    node = made_by(before_broadcast(value), p.constant)
    return node.attrs["value"].item() if node and node.attrs["value"].size == 1 else None


def may_fail(node: Node) -> bool:
    """Whether the node can fail at run time. All that is no primitive counts as such."""
    if node.op in (p.floor_divide, p.remainder):
        return node.output.dtype.is_integer and not uniform_value(node.inputs[1])
    return not isinstance(node.op, p.Primitive) or node.op in (p.gather, p.scatter)


def phi_sources(body: Block) -> dict[Value, list[Value]]:
    """What blocks may hand on as each value, and the earlier state of each list."""
    comes_from: dict[Value, list[Value]] = {}
    for node in body.walk():
        edges = [(node.outputs, node.inputs)] if node.op is p.list_append else []
        for block in node.blocks if is_control(node) else ():
            passed = yielded_values(node, block)
            edges += (node.outputs, passed), (block.params, passed), (block.params, node.inputs)
        for target, source in (pair for edge in edges for pair in zip(*edge, strict=False)):
            comes_from.setdefault(target, []).append(source)
    return comes_from


def passed_to(body: Block, ends: Iterable[Value]) -> set[Value]:
    """The ends, and all that `phi_sources` leads to from them."""
    comes_from = phi_sources(body)
    return reachable(ends, lambda value: comes_from.get(value, ()))
