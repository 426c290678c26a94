"""The graph builder: appends nodes, and records the guards on sizes that they assume."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from oarlock.graph.ir import OPS, Block, Graph, Location, Node, Op, Value
from oarlock.graph.premises import Premises
from oarlock.graph.sizes import Condition, Symbol, symbols_in
from oarlock.graph.types import Type

_current: ContextVar[Builder] = ContextVar("builder")


def current_builder() -> Builder:
    return _current.get()


class HintOracle(Protocol):
    """The source of real values for hints: it runs the graph on the inputs of one real call."""

    def resolve_hints(self, node: Node) -> None:
        """Gives the symbols that the node binds their real values as hints."""

    def tensor(self, value: Value) -> Any:
        """The real tensor, or None."""


class Builder:
    """Within `with Builder(graph):`, calling a primitive appends it to `block`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.block = graph.body
        self.location: Location | None = None
        self.is_strict = False  # In an arm, of a graph that no other will stand in for.
        self.hint_oracle: HintOracle | None = None
        self.premises = Premises()
        self.displaced: dict[Symbol, int] = {}  # The hints that those of the premises replace.

    def __enter__(self) -> Builder:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def assume(self, premises: Premises) -> None:
        """Replaces the current premises, and sets their hints on the symbols."""
        for symbol, hint in self.displaced.items():
            symbol.expect(hint)
        self.premises, self.displaced = premises, {s: s.hint for s in premises.hints}
        for symbol, hint in premises.hints.items():
            symbol.expect(hint)

    def add(
        self,
        op: Op,
        inputs: Iterable[Value],
        types: Iterable[Type],
        attrs: dict[str, Any] | None = None,
        blocks: Sequence[Block] = (),
        binds: Iterable[Symbol] = (),
    ) -> Node:
        node = Node(op, list(inputs), attrs or {}, [], list(blocks), tuple(binds), self.location)
        node.outputs = [Value(type, node) for type in types]
        return self._append(node)

    def _append(self, node: Node) -> Node:
        """Appends the node and returns it. A subclass may return an equivalent one instead."""
        self.block.nodes.append(node)
        if self.hint_oracle and node.binds and not node.blocks and self.block is self.graph.body:
            self.hint_oracle.resolve_hints(node)
        return node

    def real_tensor(self, value: Value) -> Any:
        """The value's real tensor. None without a hint oracle, or if the call may not get here."""
        is_reached = self.block is self.graph.body
        return self.hint_oracle.tensor(value) if self.hint_oracle and is_reached else None

    def holds(self, condition: Condition) -> bool:
        """Whether the condition holds. If the ranges do not tell, guards the hints' answer."""
        answer = condition.decided()
        if answer is None:
            answer = condition.evaluate()
            self.require(condition if answer else condition.negated())
        return answer

    def require(self, condition: Condition) -> None:
        """Adds a guard: the graph refuses, or fails on, a run in which the condition is false."""
        if condition.decided() or condition in self.graph.conditions:
            return
        if self.premises.imply(condition):
            return
        # An arm that is not taken must not keep the graph from serving other inputs.
        is_on_inputs = symbols_in(condition) <= set(self.graph.body.binds)
        if condition.evaluate() and is_on_inputs and not self.is_strict:
            self.graph.conditions.append(condition)
        else:
            self.add(OPS["require"], [], [], {"condition": condition})
