"""Real-tensor propagation: runs a graph as it is traced, so data-dependent sizes get real hints.

A trace normally guesses them. This is for the call in which a guess has turned out to matter.
"""

from collections.abc import Callable
from typing import Any

from oarlock.graph import Graph, Node, Symbol, Value, sizes
from oarlock.host import eager
from oarlock.host.kernels import kernel_of
from oarlock.ops.calls import call
from oarlock.runtime.replay import as_tensor, step_of


class RealTensorPropagation:
    """Runs the graph's outermost block on real inputs: only that is sure to run in eager too."""

    def __init__(self, graph: Graph, inputs: Callable[[], dict[Value, Any]]) -> None:
        self._graph, self._inputs = graph, inputs
        self._values: dict[Value, Any] = {}
        self._symbols: dict[Symbol, int] = {}
        self._seen: set[Node] = set()
        self._has_failed = False

    def resolve_hints(self, node: Node) -> None:
        self._catch_up()
        for symbol in node.binds:
            if symbol in self._symbols:
                symbol.expect(self._symbols[symbol])

    def tensor(self, value: Value) -> Any:
        self._catch_up()
        return as_tensor(self._values[value]) if value in self._values else None

    def _catch_up(self) -> None:
        values, symbols, body = self._values, self._symbols, self._graph.body
        values.update(self._inputs())
        symbols.update((symbol, symbol.hint) for symbol in body.binds)
        with eager.grad_mode(False), eager.generators_restored():
            for node in body.nodes:
                if node not in self._seen and not self._has_failed:
                    self._seen.add(node)
                    self._run(node)

    def _run(self, node: Node) -> None:
        values, symbols = self._values, self._symbols
        if _has_effects(node) or not all(x in values for x in node.inputs):
            return
        if not sizes.symbols_in(node.attrs) <= {*symbols, *node.binds}:
            return
        step = step_of(node)
        try:
            outputs = step([values[x] for x in node.inputs], values, symbols)
        except Exception:  # Eager may stop here too, so what follows is not safe to run.
            self._has_failed = True
        else:
            values.update(zip(node.outputs, outputs, strict=True))


def _has_effects(node: Node) -> bool:
    """Whether it has effects, such as printing. Paddle's kernels have none but random draws."""
    if node.op is call:
        return node.op.is_ordered(node) and kernel_of(node.attrs["kernel"].function) is None
    return any(_has_effects(inner) for block in node.blocks for inner in block.nodes)
