"""Finds where a list must be copied, since Paddle changes one in place."""

from collections.abc import Sequence

from oarlock.graph import Block, ListType, Node, Value
from oarlock.ops import primitives as p


def shared_lists(block: Block, later: frozenset[Value] = frozenset()) -> set[Node]:
    """The nodes that take a list which is read again afterwards."""
    shared: set[Node] = set()
    live = later | _lists(block.results)
    for node in reversed(block.nodes):
        inner = [x for nested in node.blocks for x in _lists_read(nested)]
        # A loop reads what comes from outside it again on the next trip.
        again = _lists(inner) - _lists_made(node) if node.op is p.loop else frozenset()
        if (live | again).intersection(node.inputs):
            shared.add(node)
        for nested in node.blocks:
            shared |= shared_lists(nested, live | again)
        live |= _lists([*node.inputs, *inner])
    return shared


def _lists(values: Sequence[Value]) -> frozenset[Value]:
    return frozenset(value for value in values if isinstance(value.type, ListType))


def _lists_read(block: Block) -> list[Value]:
    inner = (x for node in block.walk() for nested in node.blocks for x in nested.results)
    return [*block.results, *inner, *(x for node in block.walk() for x in node.inputs)]


def _lists_made(loop: Node) -> frozenset[Value]:
    nodes = [loop, *loop.blocks[0].walk()]
    params = (x for node in nodes for block in node.blocks for x in block.params)
    return _lists([*params, *(x for node in nodes for x in node.outputs)])
