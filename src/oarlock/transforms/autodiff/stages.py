"""Cuts a graph into the parts that become nodes of Paddle's tape.

One node would do for most programs, but the tape can be seen. If one result is computed from
another, then hooks on that one and `paddle.grad` by it must see all its gradient. And results
that share nothing can each be given a `backward()` of their own. An input that is no plain leaf
must not be reached from a result that does not depend on it, for it would have to get zeros. Nor
must another result. What a cut cannot part, `runtime/training.py` does by giving a stage several
nodes, each of which goes back over it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.graph import Graph, Node, Value
from oarlock.ops.autograd import leaf, optimization_barrier
from oarlock.transforms.autodiff.activity import ancestors, gradient_inputs, propagate_activity
from oarlock.transforms.autodiff.lists import is_list
from oarlock.transforms.queries import made_by
from oarlock.transforms.rewriting import Rewriter


class _Key(NamedTuple):
    """Names a stage. One with a larger key comes earlier. See `_assign`."""

    level: int
    kind_count: int
    number: int


def sources_of(graph: Graph) -> list[Value]:
    """The inputs that need a gradient, and the leaves that the program hands out."""
    pairs = zip(graph.body.params, graph.inputs, strict=True)
    leaves = [x for x in graph.body.results if made_by(x, leaf)]
    return [*(param for param, passed in pairs if passed.requires_grad), *leaves]


def tape_starts(graph: Graph) -> set[Value]:
    """The inputs that need a gradient, and every leaf that the program makes."""
    return {*sources_of(graph), *(node.output for node in graph.body.walk() if node.op is leaf)}


def taped_results(graph: Graph) -> list[int]:
    """The results to which eager would give `stop_gradient=False`."""
    return _results_from(graph, tape_starts(graph))


def results_of_inner_leaves(graph: Graph) -> list[int]:
    """The results that follow from a leaf which the program makes and does not hand out."""
    return _results_from(graph, tape_starts(graph).difference(sources_of(graph)))


def _results_from(graph: Graph, sources: set[Value]) -> list[int]:
    active = propagate_activity(graph.body.nodes, set(sources)) if sources else sources
    return [i for i, result in enumerate(graph.body.results) if result in active]


def cut_into_stages(graph: Graph) -> tuple[Graph, list[list[int]]]:
    """The graph with more results, and those that each stage gives, the earliest stage first."""
    sources = set(sources_of(graph))
    active = propagate_activity(graph.body.nodes, set(sources))
    results = [x for x in graph.body.results if x in active and x not in sources]
    kinds = _kinds(graph, results)
    stages, crossing = _assign(graph.body.nodes, active - sources, kinds)
    hidden = [x for x in crossing if x not in kinds and not is_list(x)]
    marking = _Marking(graph, {*results, *hidden})
    marked = marking.run()
    by_stage: dict[_Key, list[int]] = defaultdict(list)
    ends = [*graph.body.results, *hidden]
    marked.body.results += marking.mapped(hidden)
    for position, end in enumerate(ends):
        if end not in active or (end in sources and end.node is not None):
            continue
        if end.node is not None and end not in ends[:position]:
            by_stage[stages[end.node]].append(position)
            continue
        with marking.builder:  # A copy of an input, or of another result.
            marked.body.results[position] = optimization_barrier(marked.body.results[position])
        by_stage[_Key(-1, 0, position)].append(position)
    return marked, [by_stage[key] for key in sorted(by_stage, reverse=True)]


def _kinds(graph: Graph, results: list[Value]) -> dict[Value, frozenset[Value]]:
    """For each result, the results and the `needs_defined_grad` inputs that it depends on."""
    pairs = zip(graph.body.params, graph.inputs, strict=True)
    sensitive = frozenset(param for param, passed in pairs if passed.needs_defined_grad)
    sensitive |= {x for node in graph.body.nodes for x in gradient_inputs(node)}.intersection(
        results
    )
    return {x: sensitive and sensitive & ancestors([x]) for x in results}


def _assign(
    nodes: list[Node], active: set[Value], results: dict[Value, frozenset[Value]]
) -> tuple[dict[Node, _Key], list[Value]]:
    """Each node's stage, and the values that pass from one stage to another.

    A stage is connected, and its nodes agree in two things: the largest number of results that
    a path from the node goes on from, and the kinds of the results that it leads to.
    """
    users: dict[Value, list[Node]] = defaultdict(list)
    levels: dict[Node, int] = {}
    kinds: dict[Node, set[frozenset[Value]]] = {}
    parents: dict[Node, Node] = {}
    crossing: list[Value] = []

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for node in reversed(nodes):
        wanted = [levels[user] + (x in results) for x in node.outputs for user in users[x]]
        if not wanted and results.keys().isdisjoint(node.outputs):
            continue
        levels[node], parents[node] = max(wanted, default=0), node
        kinds[node] = {results[x] for x in node.outputs if x in results}
        kinds[node].update(*(kinds[user] for x in node.outputs for user in users[x]))
        for value in node.outputs:
            alike = [
                x for x in users[value] if (levels[x], kinds[x]) == (levels[node], kinds[node])
            ]
            for user in alike:
                parents[root(user)] = root(node)
            if len(alike) < len(users[value]):
                crossing.append(value)
        for value in active.intersection(gradient_inputs(node)):
            users[value].append(node)
    numbers = {node: number for number, node in enumerate(nodes)}
    return {x: _Key(levels[x], len(kinds[x]), numbers[root(x)]) for x in levels}, crossing


class _Marking(Rewriter):
    def __init__(self, source: Graph, marked: set[Value]) -> None:
        super().__init__(source)
        self.marked = marked

    def rewrite(self, node: Node) -> Sequence[Value]:
        pairs = zip(node.outputs, self.copy(node), strict=True)
        return [optimization_barrier(new) if old in self.marked else new for old, new in pairs]
