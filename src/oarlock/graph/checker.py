"""The IR verifier: checks scopes and types."""

import os

from oarlock.graph.ir import Block, Graph, Value
from oarlock.graph.sizes import Symbol, symbols_in


def is_checked() -> bool:
    """Whether graphs are checked, and a fault of the compiler raises rather than falls back."""
    return os.environ.get("OARLOCK_CHECKED", "0") != "0"


def check_graph(graph: Graph) -> None:
    """Raises TypeError at the first value or symbol out of scope, or node that is ill-typed."""
    if len(graph.inputs) != len(graph.body.params):
        raise TypeError("the graph's inputs and parameters differ in number")
    if unknown := symbols_in(graph.conditions) - set(graph.body.binds):
        raise TypeError(f"a condition uses {unknown}, which no input binds")
    _check_block(graph.body, set(), set())


def _check_block(block: Block, values: set[Value], symbols: set[Symbol]) -> None:
    local_values, local_symbols = list(block.params), list(block.binds)
    values.update(local_values)
    symbols.update(local_symbols)
    for node in block.nodes:
        if not values.issuperset(node.inputs):
            raise TypeError(f"{node.op} at {node.location} uses a value that is out of scope")
        if unknown := node.used_symbols() - symbols:
            raise TypeError(f"{node.op} at {node.location} uses {unknown}, out of scope")
        if symbols.intersection(node.binds) or values.intersection(node.outputs):
            raise TypeError(f"{node.op} at {node.location} defines something a second time")
        for inner in node.blocks:
            _check_block(inner, values, symbols)
        node.op.verify(node)
        local_values += node.outputs
        local_symbols += node.binds
        values.update(node.outputs)
        symbols.update(node.binds)
    if not values.issuperset(block.results):
        raise TypeError("a block yields a value that is out of scope")
    values.difference_update(local_values)
    symbols.difference_update(local_symbols)
