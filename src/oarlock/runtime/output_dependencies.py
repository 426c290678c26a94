"""Output dependencies: shows on the tape that a branch or loop computed one result from another.

The native backward pass takes such a gradient straight to the inputs. That is right unless someone
watches the earlier result, by a hook or by `paddle.grad`. So the later result gets one more node,
with an edge to the earlier. If that is watched, the node runs the graph again on Paddle's kernels
to find the part in question. It sends the part to the tensor that the user holds, and its negative
to the tensor behind that one, since the native pass will add it once more.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache, partial, reduce
from graphlib import TopologicalSorter
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph import Block, Builder, DType, Graph, Node, Value
from oarlock.host import eager, gradients, tape
from oarlock.ops import primitives as p
from oarlock.ops.calls import call
from oarlock.ops.taping import is_inexact
from oarlock.runtime.replay import replay
from oarlock.transforms.autodiff import Derivative, taped_results
from oarlock.transforms.autodiff.activity import (
    ancestors,
    differentiable_outputs,
    gradient_inputs,
    gradient_sources,
)
from oarlock.transforms.autodiff.cotangents import INTEGER, integer_vector
from oarlock.transforms.queries import is_control, passed_to, yielded_values
from oarlock.transforms.rewriting import Pass, Rewriter

_REFUSAL = (
    "a hook or `paddle.grad` watches a result of `{}` from which a tensor's loop or `if` computed "
    'another result, and {}. Pass backend="paddle" to `to_static`'
)


def differentiate(graph: Graph, expand: Pass) -> tuple[Derivative, list[tuple[int, int]]]:
    """The derivative, and the `_dependent_pairs`. A last result tells which hold on the path."""
    pairs = _dependent_pairs(graph)
    tracked = _with_lineage(graph, pairs) if pairs else graph
    return Derivative(tracked, expand, bare={i for pair in pairs for i in pair}), pairs


class OutputDependencies:
    def __init__(self, graph: Graph, pairs: list[tuple[int, int]]) -> None:
        self.graph, self.pairs = graph, pairs
        self._on_path = lru_cache(self._earlier_results)
        self.tensors = [i for i, passed in enumerate(graph.inputs) if not passed.is_number]

    def show(self, inputs: Sequence[Any], results: list[Any]) -> None:
        """Replaces the related results, which are `bare`, by those that the user is to get."""
        ordered = self._on_path(*results.pop().tolist())
        bare, versions = list(results), self._versions(inputs)
        for position, earlier in ordered.items():
            result = bare[position]
            if result.is_leaf:
                continue
            if earlier := [i for i in earlier if not bare[i].is_leaf]:
                nodes = {i: gradients.node_of(results[i]) for i in earlier}
                sources = [result, *(x for i in earlier for x in (results[i], bare[i]))]
                pull_back = partial(self._pull_back, inputs, versions, position, nodes)
                (result,) = tape.attach_bare(sources, [tape.hookable(result.detach())], pull_back)
            results[position] = tape.hookable(result)

    def _earlier_results(self, *orders: int) -> dict[int, list[int]]:
        """For each result in the pairs, the earliest first, those that it was computed from."""
        earlier: dict[int, list[int]] = {i: [] for pair in self.pairs for i in pair}
        for (source, result), order in zip(self.pairs, orders, strict=True):
            if order > 0:
                earlier[result].append(source)
        return {i: earlier[i] for i in TopologicalSorter(earlier).static_order()}

    def _versions(self, inputs: Sequence[Any]) -> list[int]:
        return [inputs[i].inplace_version for i in self.tensors]

    def _pull_back(
        self, inputs: Any, versions: list[int], position: int, nodes: dict[int, int], grads: Any
    ) -> list[Any]:
        (grad,), parts = grads, {}
        watched = [i for i, node in nodes.items() if gradients.is_watched(node)]
        if watched and grad is not None:
            if obstacle := self._obstacle(inputs, versions):
                raise RuntimeError(_REFUSAL.format(self.graph.name, obstacle))
            parts = self._parts(inputs, position, grad, watched)
        pairs = [(parts[i], -parts[i]) if i in parts else (None, None) for i in nodes]
        return [grad, *(x for pair in pairs for x in pair)]

    def _obstacle(self, inputs: Sequence[Any], versions: list[int]) -> str | None:
        if eager.is_grad_enabled():
            return "`create_graph` is set"
        if any(node.op is call and call.is_ordered(node) for node in self.graph.body.walk()):
            return "the call draws random numbers or has other effects"
        if versions != self._versions(inputs) or any(x.is_written for x in self.graph.inputs):
            return "an input has been changed in place"
        return None

    def _parts(self, inputs: Any, position: int, grad: Any, watched: list[int]) -> dict[int, Any]:
        """What reaches each watched result from the one at `position`, and through no other."""
        pairs = zip(inputs, self.graph.inputs, strict=True)
        leaves = [tape.as_leaf(x) if passed.requires_grad else x for x, passed in pairs]
        results, parts = replay(self.graph, copies=False)(*leaves), {}
        assert results is not None

        def keep(i: int, part: Any) -> Any:
            parts[i] = part.clone()
            return part.new_zeros(part.shape)

        with eager.grad_mode(True):
            for i in watched:
                results[i].register_hook(partial(keep, i))
        tape.backward([results[position]], [grad])
        return parts


class _AliasesAndDependents(NamedTuple):
    """The aliases of one value (`twins`), and the values computed from them (`later`)."""

    twins: set[Value]
    later: set[Value]


_State: TypeAlias = dict[Value, _AliasesAndDependents]


def _dependent_pairs(graph: Graph) -> list[tuple[int, int]]:
    """The pairs of results of which the second may be computed from the first.

    There are none if the stages show every relation. But a result of a branch or a loop is the very
    tensor that some op made, within the block or before it, and whatever else was computed from
    that tensor does not go through the result in the graph.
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


def _with_lineage(graph: Graph, pairs: Sequence[tuple[int, int]]) -> Graph:
    """A copy with one more result: a vector with the `Lineage.order` of each pair of results."""
    graph = Rewriter(graph).run()
    lineage, results = Lineage(graph), graph.body.results
    orders = [lineage.order(results[a], results[b]) for a, b in pairs]
    with Builder(graph):
        results.append(integer_vector(orders))
    return graph


class Lineage:
    """Adds the phis that track dependencies to the graph's branches and loops, in place."""

    def __init__(self, graph: Graph) -> None:
        with Builder(graph) as builder, builder.inside(Block()) as start:
            self.signs = {sign: p.constant(sign, DType.INT64) for sign in (-1, 0, 1)}
        graph.body.nodes[:0] = start.nodes
        self.graph = graph
        self.homes: dict[Node, Block] = {}
        self.orders: dict[tuple[Value, Value], Value] = {}
        self.makers: dict[Value, Node | None] = {}
        self._visit(graph.body, None)
        self.times = {value: time for time, value in enumerate(self.makers)}

    def _visit(self, block: Block, owner: Node | None) -> None:
        self.makers |= dict.fromkeys(block.params, owner)
        for node in block.nodes:
            self.homes[node] = block
            for inner in node.blocks:
                self._visit(inner, node)
            self.makers |= dict.fromkeys(node.outputs, node)

    def order(self, a: Value, b: Value) -> Value:
        """On the path taken: 0 if they are one tensor, 1 if `b` comes from `a`, and else -1."""
        if a is b:
            return self.signs[0]
        last = max(a, b, key=self.times.__getitem__)
        if (node := self.makers[last]) is None or not is_control(node):
            return self._of_later(a, b) if last is b else self.signs[-1]
        if (a, b) not in self.orders:
            (self._add_output if last.node else self._add_param)(node, a, b)
        return self.orders[a, b]

    def _of_later(self, a: Value, b: Value) -> Value:
        """The order, if `b` is an input or the result of an op, and comes after `a`."""
        if b.node is None:
            return self.signs[-1]
        if (a, b) not in self.orders:
            orders = dict.fromkeys(self.order(a, x) for x in self._operands(a, b))
            with Builder(self.graph) as builder, builder.inside(Block()) as added:
                closest = reduce(p.maximum, orders, self.signs[-1])
                self.orders[a, b] = p.select(closest < 0, self.signs[-1], self.signs[1])
            nodes = self.homes[b.node].nodes
            after = nodes.index(b.node) + 1
            nodes[after:after] = added.nodes
        return self.orders[a, b]

    def _operands(self, a: Value, b: Value) -> list[Value]:
        """What `b` is computed from, back to `a`, to older values, or to the edge of a block."""
        pending, seen, ends = [b], {b}, []
        for value in pending:
            if value.node is None or is_control(value.node) or self.times[value] <= self.times[a]:
                ends.append(value)
            else:
                fresh = [x for x in gradient_sources(value) if x not in seen]
                seen.update(fresh)
                pending += fresh
        return ends

    def _add_output(self, node: Node, a: Value, b: Value) -> None:
        for block in node.blocks:
            order = self._of_sources(a, b, node.outputs, yielded_values(node, block))
            block.results.append(order)
        self.orders[a, b] = Value(INTEGER, node)
        node.outputs.append(self.orders[a, b])

    def _add_param(self, node: Node, a: Value, b: Value) -> None:
        (body,), param = node.blocks, Value(INTEGER)
        self.orders[a, b], count = param, len(body.params)
        node.inputs.append(self._of_sources(a, b, body.params, node.inputs))
        body.params.append(param)
        node.outputs.insert(count, Value(INTEGER, node))
        body.results.insert(1 + count, param)  # For now, since what follows may come back here.
        following = self._of_sources(a, b, body.params, yielded_values(node, body))
        body.results[1 + count] = following

    def _of_sources(self, a: Value, b: Value, targets: list[Value], sources: list[Value]) -> Value:
        source_of = dict(zip(targets, sources, strict=False))
        return self.order(source_of.get(a, a), source_of.get(b, b))
