"""Finds the results that are computed from other results in a way that no stage shows.

A result of a branch or a loop is the very tensor that some op made, within the block or before it.
Whatever else was computed from that tensor does not go through the result in the graph.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias

from oarlock.graph import Block, Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.taping import is_inexact
from oarlock.transforms.autodiff import taped_results
from oarlock.transforms.autodiff.activity import ancestors, differentiable_outputs, gradient_inputs
from oarlock.transforms.queries import is_control, passed_to, yielded_values


class _AliasesAndDependents(NamedTuple):
    """The aliases of one value (`twins`), and the values computed from them (`later`)."""

    twins: set[Value]
    later: set[Value]


_State: TypeAlias = dict[Value, _AliasesAndDependents]


def dependent_pairs(graph: Graph) -> list[tuple[int, int]]:
    """The pairs of results of which the second may be computed from the first.

    There are none if the stages show every relation.
    """
    taped = taped_results(graph)
    # A relation costs a sum of gradients on the tape, which Paddle has not for integers.
    results = {i: graph.body.results[i] for i in taped if is_inexact(graph.body.results[i])}
    if len(results) < 2 or not any(x.node and is_control(x.node) for x in results.values()):
        return []
    search = _DependencySearch(graph.body, results.values())
    state = search.run(graph.body, {})
    sources = {j: x for j, x in results.items() if x in state}
    earlier = {
        i: [j for j, x in sources.items() if result in state[x].later and x is not result]
        for i, result in results.items()
    }
    if all(
        not search.aside.get(results[j])
        or search.aside[results[j]].isdisjoint(ancestors([results[i]], stops=[results[j]]))
        for i in earlier
        for j in earlier[i]
    ):
        return []
    return [(j, i) for i in earlier for j in earlier[i]]


class _DependencySearch:
    """A dataflow analysis of the aliases and dependents of each value that may become a result."""

    def __init__(self, body: Block, results: Iterable[Value]) -> None:
        self.aside: dict[Value, set[Value]] = {}  # Aliases and dependents of a new output.
        self.followed = passed_to(body, results)

    def run(self, block: Block, state: _State) -> _State:
        state = _joined(state, {})
        for node in block.nodes:
            if is_control(node):
                state = self._control(node, state)
                for x in state.keys() & node.outputs:
                    self.aside[x] = (state[x].twins | state[x].later) - {x}
                continue
            sources = gradient_inputs(node)
            for twins, later in state.values():
                if not (twins.isdisjoint(sources) and later.isdisjoint(sources)):
                    later.update(differentiable_outputs(node))
            state.update(
                (x, _AliasesAndDependents({x}, set())) for x in node.outputs if x in self.followed
            )
        return state

    def _control(self, node: Node, state: _State) -> _State:
        if node.op is p.branch:
            ends = (self._left(node, x, self.run(x, state), node.outputs) for x in node.blocks)
            return _joined(*ends)
        (body,) = node.blocks
        start = self._renamed(state, node.inputs, body.params, ())
        while True:
            end = self.run(body, start)
            widened = _joined(start, self._left(node, body, end, body.params))
            if widened == start:
                return self._left(node, body, end, node.outputs)
            start = widened

    def _left(self, node: Node, block: Block, state: _State, targets: list[Value]) -> _State:
        local = {*block.params, *(x for inner in block.nodes for x in inner.outputs)}
        return self._renamed(state, yielded_values(node, block), targets, local)

    def _renamed(
        self, state: _State, sources: list[Value], targets: list[Value], gone: Collection[Value]
    ) -> _State:
        pairs = list(zip(sources, targets, strict=False))

        def image(values: set[Value]) -> set[Value]:
            return values.difference(gone).union(new for old, new in pairs if old in values)

        mapped = {
            x: _AliasesAndDependents(image(twins), image(later))
            for x, (twins, later) in state.items()
        }
        passed = {new: mapped[old] for old, new in pairs if old in mapped and new in self.followed}
        return {x: related for x, related in mapped.items() if x not in gone} | passed


def _joined(first: _State, second: _State) -> _State:
    """The join of two states. It shares no set with either."""
    joined: _State = {}
    for value, (twins, later) in (*first.items(), *second.items()):
        related = joined.setdefault(value, _AliasesAndDependents(set(), set()))
        related.twins.update(twins)
        related.later.update(later)
    return joined
