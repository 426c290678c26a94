"""Collectives as ordered nodes. They are never probed: what they fill keeps its type."""

from collections.abc import Iterable

from oarlock.graph import Block, Node
from oarlock.host.collectives import Collective
from oarlock.ops.calls import call, call_of


def is_collective(node: Node) -> bool:
    return node.op is call and type(call_of(node).op) is Collective


def communicates(nodes: Iterable[Node]) -> bool:
    """Whether the nodes or their blocks hold a collective, those of backward passes included."""
    return any(map(is_collective, Block(nodes=list(nodes)).walk()))
