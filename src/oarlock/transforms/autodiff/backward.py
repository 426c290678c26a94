"""Splits a graph that needs gradients into a forward graph and its backward graphs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oarlock.graph import MOST_AXES, Block, Builder, Graph, Input, Symbol, TensorType, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, grad_defined, leaf
from oarlock.ops.formulas.idioms import flat
from oarlock.transforms.autodiff.activity import ancestors, propagate_activity, sure_ancestors
from oarlock.transforms.autodiff.cotangents import INTEGER, Cotangent, either, integer_vector
from oarlock.transforms.autodiff.nested import expand_gradients
from oarlock.transforms.autodiff.partition import (
    can_rematerialize,
    choose_saved,
    operands_in_memory,
)
from oarlock.transforms.autodiff.preparation import finished
from oarlock.transforms.autodiff.products import factors_behind, sources_by_value
from oarlock.transforms.autodiff.residuals import (
    Rematerialization,
    ResidualTable,
    resolve_residuals,
    unavailable,
)
from oarlock.transforms.autodiff.reverse_pass import ReversePass
from oarlock.transforms.autodiff.stages import (
    cut_into_stages,
    results_of_inner_leaves,
    sources_of,
    taped_results,
)
from oarlock.transforms.queries import free_values, made_by, reads, viewed
from oarlock.transforms.rewriting import Pass


class Dependencies(NamedTuple):
    """The inputs of a stage that the gradient of one of its outputs reaches."""

    always: frozenset[int]
    flags: dict[int, int]  # Those that it reaches on some paths, and the flag that tells.

    def on_path(self, flags: Sequence[int]) -> frozenset[int]:
        return self.always.union([i for i, flag in self.flags.items() if flags[flag]])


@dataclass(eq=False)
class Stage:
    """A part of the graph that becomes one node of Paddle's tape.

    Its `outputs`, `inputs` and `saved` values are given by their places, which count through the
    forward graph's inputs and then its results. The three lists after those index `saved`.
    """

    outputs: list[int]
    inputs: list[int] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)
    exposed: list[int] = field(default_factory=list)  # In the user's hands as well.
    saved_outputs: list[int] = field(default_factory=list)
    derived: list[int] = field(default_factory=list)  # Computed from its inputs.
    # For an input that a path may not use, and an output that may depend on no input.
    flags: dict[int, int] = field(default_factory=dict)
    bare: set[int] = field(default_factory=set)  # Outputs that get no view for the sake of hooks.
    dependencies: dict[int, Dependencies] = field(default_factory=dict)  # By output, if several.
    unshared: set[int] = field(default_factory=set)  # Inputs that some output may not depend on.
    # For each output, the inputs behind each factor of a product. See `products.py`.
    factors: dict[int, set[frozenset[int]]] = field(default_factory=dict)


class Pullback(NamedTuple):
    """A backward graph. It takes the sizes, the stage's residuals and the seeds' cotangents.

    It gives the gradients of the inputs at the places `yields`. If the forward pass cannot know
    which of them exist, a vector of flags follows.
    """

    graph: Graph
    yields: list[int]


class Derivative:
    """A differentiated graph. `forward` gives its results, the residuals, and a vector last.

    The vector, absent if it would be empty, holds the sizes and then the stages' flags.
    """

    def __init__(self, captured: Graph, expand: Pass, bare: Collection[int] = ()) -> None:
        """The results at `bare` get no view for the sake of hooks, as those of PyLayers do not."""
        taped = taped_results(captured)
        # On a path where no input is behind them, a leaf that stays within the call may be.
        self.of_inner_leaves = results_of_inner_leaves(captured)
        self.result_count = len(captured.body.results)
        marked, outputs = cut_into_stages(captured)
        self._graph = graph = expand_gradients(marked, sources_of(marked), expand)
        self._tapes = ResidualTable()
        self._values = [*graph.body.params, *graph.body.results]
        first = len(graph.body.params)
        results = enumerate(captured.body.results)
        hookable = {i for i, x in results if not (i in bare or custom_gradient.is_pylayers(x))}
        self.stages = [
            Stage([first + i for i in group], bare={first + i for i in group if i not in hookable})
            for group in outputs
        ]
        self._ends = {self._values[i]: i for stage in self.stages for i in stage.outputs}
        self._ends |= {x: self._values.index(x) for x in sources_of(graph)}
        self._saved: dict[Stage, list[Value]] = {}
        self._symbols: list[Symbol] = []
        self._computed: dict[int, set[Value]] = {}
        flags: list[Value] = []
        for stage in self.stages:
            self._plan(stage, flags)
        self.stages = [stage for stage in self.stages if stage.inputs]
        for stage in self.stages:
            self._find_factors(stage, marked)
        staged = {place for stage in self.stages for place in stage.outputs}
        # These need a gradient, and pass none on to an input.
        unstaged = [i for i in taped if first + i not in staged]
        self.leaves = [first + i for i in unstaged if made_by(captured.body.results[i], leaf)]
        self.dead_ends = [first + i for i in unstaged if first + i not in self.leaves]
        self.size_count = len(self._symbols)
        self.has_numbers = bool(self._symbols or flags)
        self.forward = self._forward(flags)

    def _stops(self, stage: Stage) -> dict[Value, int]:
        return {x: i for x, i in self._ends.items() if i not in stage.outputs}

    def _sweep(self, stage: Stage, seeds: Sequence[int]) -> tuple[Block, dict[int, Cotangent]]:
        """Runs a reverse pass: a block of the seeds' cotangents, and in it those of the inputs."""
        graph, seeded = self._graph, [self._values[i] for i in seeds]
        stops = self._stops(stage)
        block = Block([Value(x.type) for x in seeded])
        with Builder(graph) as builder, builder.inside(block):
            sweep = ReversePass(
                propagate_activity(graph.body.nodes, set(sources_of(graph))), self._tapes, stops
            )
            for value, param in zip(seeded, block.params, strict=True):
                sweep.accumulate(value, Cotangent(param))
            sweep.run(graph.body)
            grads = {i: grad for x, i in stops.items() if (grad := sweep.total(x)) is not None}
        resolve_residuals(block)
        return block, grads

    def _plan(self, stage: Stage, flags: list[Value]) -> None:
        block, grads = self._sweep(stage, stage.outputs)
        stage.inputs = list(grads)
        uncertain = {i: grad.reached for i, grad in grads.items() if grad.reached is not None}
        if uncertain:
            stage.flags = {i: len(flags) + n for n, i in enumerate(uncertain)}
            flags += self._in_forward(block, uncertain.values())
        if len(stage.outputs) > 1:
            self._find_dependencies(stage, flags)
        self._save(stage, self._needed(block, grads))
        bound = [*self._graph.body.binds, *(s for n in self._graph.body.nodes for s in n.binds)]
        used = _symbols_used(self._closed(stage, block, grads, bound))
        self._symbols += [s for s in bound if s in used and s not in self._symbols]

    def _find_dependencies(self, stage: Stage, flags: list[Value]) -> None:
        """Finds the inputs that each output depends on, and flags those that may depend on none."""
        graph, stops = self._graph, self._stops(stage)
        sources, inputs = set(sources_of(graph)), {x for x in stops if stops[x] in stage.inputs}
        # A parameter may get a hook later.
        plain = {
            i for i, x in enumerate(graph.inputs) if not (x.needs_defined_grad or x.is_parameter)
        }
        is_masked = any(node.op is grad_defined for node in graph.body.walk())
        for place in stage.outputs:
            output = self._values[place]
            possible = {stops[x] for x in inputs & ancestors([output], stops)}
            sure = {stops[x] for x in inputs & sure_ancestors([output], stops) if not is_masked}
            may_be_constant = sources.isdisjoint(sure_ancestors([output]))
            stage.dependencies[place] = Dependencies(frozenset(possible), {})
            if not (may_be_constant or possible - sure - plain):
                continue
            block, grads = self._sweep(stage, [place])
            wanted = {i: x.reached for i, x in grads.items() if x.reached is not None}
            wanted = {i: flag for i, flag in wanted.items() if i not in plain}
            numbers = {i: len(flags) + n for n, i in enumerate(wanted)}
            stage.dependencies[place] = Dependencies(frozenset(grads.keys() - wanted), numbers)
            with Builder(graph) as builder, builder.inside(block):
                flag = either(list(grads.values())) if grads and may_be_constant else None
            if flag is not None:
                stage.flags[place], wanted[place] = len(flags) + len(wanted), flag
            flags += self._in_forward(block, wanted.values()) if wanted else []
        shared = frozenset.intersection(*(x.always for x in stage.dependencies.values()))
        stage.unshared = set(stage.inputs) - shared

    def _find_factors(self, stage: Stage, marked: Graph) -> None:
        values = [*marked.body.params, *marked.body.results]
        starts = {values[i]: i for i in stage.inputs}
        factors = {i: factors_behind([values[i]], starts) for i in stage.outputs}
        sources = sources_by_value(marked.body, starts) if any(factors.values()) else {}
        stage.factors = {i: {sources[x] for x in factors[i] if x in sources} for i in factors}

    def ties(self, stage: Stage, seeds: Sequence[int], pullback: Pullback) -> dict[int, set[int]]:
        """For an input, those to which its gradient passes nothing where eager's passes zeros."""
        factors = {x for i in seeds for x in stage.factors.get(i, ())}
        if not factors:
            return {}
        behind = sources_by_value(self._graph.body, {self._values[i]: i for i in stage.inputs})
        body, saved = pullback.graph.body, self._saved[stage]
        params = zip(body.params[self.size_count :], range(len(saved)), strict=False)
        used, ties = sources_by_value(body, dict(params)), {}
        for place, result in zip(pullback.yields, body.results, strict=False):
            reached = {i for n in used.get(result, ()) for i in behind.get(saved[n], ())}
            if missed := {i for factor in factors if place in factor for i in factor} - reached:
                ties[place] = missed
        return ties

    def saved_from(self, stage: Stage, place: int) -> list[int]:
        """Those of the stage's `derived` values that may be computed from one of its inputs."""
        if place not in self._computed:
            self._computed[place] = propagate_activity(
                self._graph.body.nodes, {self._values[place]}
            )
        return [i for i in stage.derived if self._saved[stage][i] in self._computed[place]]

    def _save(self, stage: Stage, needed: list[Value]) -> None:
        body = self._graph.body
        passed = dict(zip(body.params, self._graph.inputs, strict=True))
        places = {value: place for place, value in reversed(list(enumerate(self._values)))}
        # An op's gradient reads the op's result, and not the barrier after it.
        op_results = {node.inputs[0]: i for i in stage.outputs if (node := self._values[i].node)}
        op_results = {value: i for value, i in op_results.items() if value not in places}
        places |= op_results
        exposed = {*body.results, *op_results, *(x for x in passed if not passed[x].is_number)}
        # Eager holds only what a gradient reads itself. Any other input may be changed meanwhile.
        held = exposed.intersection(map(viewed, needed))
        held -= {x for x in passed if passed[x].is_written}
        active = propagate_activity(body.nodes, set(sources_of(self._graph)))
        self._saved[stage] = choose_saved(needed, exposed | operands_in_memory(body))
        for index, value in enumerate(self._saved[stage]):
            if value not in places or (value in exposed and value not in held):
                places[value] = len(self._values)
                self._values.append(value)
            stage.saved.append(places[value])
            if value in held:
                stage.exposed.append(index)
            if places[value] in stage.outputs:
                stage.saved_outputs.append(index)
            if value in active and places[value] not in stage.inputs:
                stage.derived.append(index)

    def _in_forward(self, block: Block, flags: Iterable[Value]) -> list[Value]:
        """Copies flags to the forward graph: they depend on the path, not on any cotangent."""
        with Builder(self._graph):
            copy = Rematerialization()
            copy.values.update((param, p.zeros(param.type)) for param in block.params)
            return copy.inline(replace(block, results=list(flags)))

    def _needed(self, block: Block, grads: dict[int, Cotangent]) -> list[Value]:
        with Builder(self._graph) as builder, builder.inside(block):
            block.results = [grad.or_zeros() for grad in grads.values()]
        free = free_values(block)
        whole = Graph(body=Block([*free, *block.params], block.nodes, block.results))
        live = finished(whole, keeps_gradients=True).body
        used = set(free_values(Block([], live.nodes, live.results)))
        return [x for x, twin in zip(free, live.params, strict=False) if twin in used]

    def _forward(self, flags: list[Value]) -> Graph:
        graph = self._graph
        with Builder(graph):
            numbers = [p.size_value(symbol.size) for symbol in self._symbols] + flags
            vector = [integer_vector(numbers)] if numbers else []
            tensors = self._values[len(graph.body.params) :]
            results = [*(flat(x) if x.rank > MOST_AXES else x for x in tensors), *vector]
        inputs = [replace(passed, requires_grad=False) for passed in graph.inputs]
        return finished(replace(graph, body=replace(graph.body, results=results), inputs=inputs))

    def pullback(self, stage: Stage, seeds: Sequence[int]) -> Pullback:
        """The backward graph for the seeds: places of the stage's outputs, or of its residuals."""
        block, grads = self._sweep(stage, seeds)
        grads = {i: grads[i] for i in stage.inputs if i in grads}
        is_foreseen = list(seeds) == stage.outputs
        reports = not is_foreseen and any(grad.reached is not None for grad in grads.values())
        graph = self._closed(stage, block, grads, self._symbols, reports)
        return Pullback(graph, list(grads))

    def _closed(
        self,
        stage: Stage,
        block: Block,
        grads: dict[int, Cotangent],
        symbols: list[Symbol],
        reports: bool = False,
    ) -> Graph:
        """The block as a graph of its own, which rematerializes what was not saved."""
        source, graph = self._graph, Graph(f"{self._graph.name}.backward")
        for symbol in symbols:
            graph.add_input(INTEGER, Input(is_number=True, symbol=symbol))
        with Builder(source) as builder, builder.inside(block):
            block.results = [grad.or_zeros() for grad in grads.values()]
            if reports:
                block.results.append(integer_vector([grad.flag for grad in grads.values()]))
        with Builder(graph):
            copy = _Restoration(source.body)
            for place, value in zip(stage.saved, self._saved[stage], strict=True):
                passed = source.inputs[place] if place < len(source.inputs) else Input()
                passed = Input(passed.strides, is_number=passed.is_number)
                copy.values[value] = _received(graph, value, passed, value.name or "")
            copy.values.update((x, _received(graph, x, Input())) for x in block.params)
            graph.body.results = copy.inline(block)
        return finished(graph, keeps_gradients=True)


def _symbols_used(graph: Graph) -> set[Symbol]:
    shapes = [value.type.shape for value in graph.body.params]
    return sizes.symbols_in([shapes, [passed.strides for passed in graph.inputs]]).union(
        *(node.used_symbols() for node in graph.body.walk())
    )


def _received(graph: Graph, value: Value, passed: Input, name: str = "") -> Value:
    """Adds an input for the value. One with more axes than Paddle allows is passed flat."""
    shape = (sizes.product(value.shape),) if value.rank > MOST_AXES else value.shape
    return p.reshape(graph.add_input(TensorType(value.dtype, shape), passed, name), value.shape)


class _Restoration(Rematerialization):
    """Rematerializes each forward value that was not saved, just before its first use."""

    def __init__(self, forward: Block) -> None:
        super().__init__(is_backward=True)
        self.order = {node: position for position, node in enumerate(forward.nodes)}
        self.top = self.builder.block

    def inline(self, block: Block) -> list[Value]:
        if self.builder.block is not self.top:
            return super().inline(block)
        for node in block.nodes:
            self._restore(reads(node))
            self.visit(Block(nodes=[node]))
        self._restore(block.results)
        return self.mapped(block.results)

    def _restore(self, values: Sequence[Value]) -> None:
        pending, nodes = list(values), set()
        while pending:
            value = pending.pop()
            if value in self.values or value.node in nodes:
                continue
            if value.node is not None and can_rematerialize(value.node):
                nodes.add(value.node)
                pending += value.node.inputs
            else:
                self.values[value] = self.builder.add(unavailable, [], [value.type]).output
        self.visit(Block(nodes=sorted(nodes, key=self.order.__getitem__)))
