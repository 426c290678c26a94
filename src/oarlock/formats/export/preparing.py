"""From a captured graph to one that holds only what a format can express."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from oarlock.codegen.cpu.expand import expand_for_autodiff
from oarlock.codegen.cpu.target import host_target
from oarlock.formats.errors import not_exportable
from oarlock.formats.export.legalize import Legalization
from oarlock.formats.export.squeezes import tests_left_to_engine
from oarlock.graph import Condition, Graph, Node, Value, sizes
from oarlock.graph.premises import holds_unless_empty
from oarlock.ops import primitives as p
from oarlock.ops.calls import called_name
from oarlock.ops.formulas import op_def
from oarlock.transforms.autodiff import without_autograd
from oarlock.transforms.dead_code import remove_dead_code
from oarlock.transforms.failures import calls_made_to_raise
from oarlock.transforms.lower import lower
from oarlock.transforms.simplify import simplify


@dataclass(frozen=True)
class Traced:
    """A graph, and what its parameters and results are called in a file."""

    graph: Graph
    inputs: dict[str, int]  # Positions among the graph's parameters.
    weights: dict[str, tuple[int, Any]]  # The same, with the tensors.
    outputs: list[str]
    states: list[str]  # The weights whose new contents follow the outputs among the results.
    written: list[str]  # The inputs whose new contents follow those.

    def size_names(self) -> dict[sizes.Symbol, tuple[str, int]]:
        """The input and axis that each free size comes from."""
        sources: dict[sizes.Symbol, tuple[str, int]] = {}
        for name, position in self.inputs.items():
            for axis, size in enumerate(self.graph.body.params[position].shape):
                if isinstance(size, sizes.Polynomial) and size.symbol:
                    sources.setdefault(size.symbol, (name, axis))
        return sources


def prepared(
    traced: Traced, has_form: Callable[[Node], bool], is_imperative: bool = False
) -> Graph:
    """The graph for a format: calls without `has_form` become their formulas, if they have any.

    A format that `is_imperative` can write to an input, and settles ranks as it runs.
    """
    for node in calls_made_to_raise(traced.graph):  # Engines prune such an op.
        name = called_name(node)
        raise not_exportable(f"`{name}` is called only for its exception", node.location)
    source = traced.graph if is_imperative else _without_writes(traced)
    # Convolutions have gradient rules only in a target's form.
    source = without_autograd(source, partial(expand_for_autodiff, target=host_target()))
    spelled = remove_dead_code(Legalization(source).run())
    # A call that stays does with an empty input what eager does. A formula asks again.
    _drop(spelled, _against_empty_inputs(spelled))
    _drop(spelled, tests_left_to_engine(spelled, set(_conditions(spelled)), is_imperative))
    graph = simplify(lower(spelled, keep=lambda node: has_form(node) or _is_native_only(node)))
    required: list[tuple[Condition, Any]] = [(condition, None) for condition in graph.conditions]
    required += [(n.attrs["condition"], n.location) for n in graph.body.nodes if n.op is p.require]
    names = traced.size_names()
    for condition, location in required:
        if (symbol := _symbol_fixed_by(condition)) in names:
            name, axis = names[symbol]
            raise not_exportable(f"axis {axis} of `{name}` is free, but an op fixes it", location)
    _drop_idle_conditions(graph)
    return graph


def _without_writes(traced: Traced) -> Graph:
    """The graph without writes to inputs. Each must be an output too, for the caller to get."""
    body, count = traced.graph.body, len(traced.outputs) + len(traced.states)
    for name, contents in zip(traced.written, body.results[count:], strict=True):
        if contents not in body.results[: len(traced.outputs)]:
            reason = (
                f"the argument `{name}` is written to, which the format cannot do. Return it too"
            )
            raise not_exportable(reason, contents.node.location if contents.node else None)
    return replace(traced.graph, body=replace(body, results=body.results[:count]))


def _is_native_only(node: Node) -> bool:
    return op_def(called_name(node)).is_native_only


def _drop_idle_conditions(graph: Graph) -> None:
    """Drops equalities of two sizes, which an op checks itself or broadcasts as in eager.

    Only a graph that goes on to compute with one of the sizes needs to assert it.
    """
    # Such as `min(n, 1) == 1` for `x - x[:1]`. With no rows, the op broadcasts as in eager.
    _drop(graph, {c for c in _against_empty_inputs(graph) if c.relation == "=="})
    conditions = _conditions(graph)
    idle = {condition for condition in conditions if _equates_two_sizes(condition)}
    others = [node.attrs for node in graph.body.walk() if node.op is not p.require]
    used = sizes.symbols_in([others, [c for c in conditions if c not in idle]])
    while needed := {c for c in idle if sizes.symbols_in(c) & used}:
        idle -= needed
        used |= sizes.symbols_in(list(needed))
    _drop(graph, idle)


def _conditions(graph: Graph) -> list[Condition]:
    required = (node.attrs["condition"] for node in graph.body.walk() if node.op is p.require)
    return [*graph.conditions, *required]


def _against_empty_inputs(graph: Graph) -> set[Condition]:
    """The conditions that only an empty input can fail."""
    inputs = set(graph.body.binds)
    return {
        c for c in _conditions(graph) if sizes.symbols_in(c) <= inputs and holds_unless_empty(c)
    }


def _drop(graph: Graph, conditions: set[Condition]) -> None:
    graph.conditions[:] = [c for c in graph.conditions if c not in conditions]
    for block in [graph.body, *(inner for node in graph.body.walk() for inner in node.blocks)]:
        block.nodes[:] = [
            x
            for x in block.nodes
            if x.op is not p.require or x.attrs["condition"] not in conditions
        ]


def _equates_two_sizes(condition: Condition) -> bool:
    symbols = [symbol.size for symbol in sizes.symbols_in(condition)]
    if condition.relation != "==" or len(symbols) != 2:
        return False
    return condition.size in (symbols[0] - symbols[1], symbols[1] - symbols[0])


def _symbol_fixed_by(condition: Condition) -> Any:
    if condition.relation == "==" and isinstance(condition.size, sizes.Polynomial):
        match [monomial for monomial, _ in condition.size.terms if monomial]:
            case [(sizes.Symbol() as symbol,)]:
                return symbol
    return None


def is_used(value: Value, graph: Graph) -> bool:
    """Whether a parameter's elements or sizes matter to the graph."""
    symbols = sizes.symbols_in(value.shape)
    return value in graph.body.results or any(
        value in node.inputs
        or symbols & node.used_symbols()
        or any(value in block.results for block in node.blocks)
        for node in graph.body.walk()
    )
