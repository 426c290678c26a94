"""Traces a function as one graph from specs alone, on arguments that are made up to fit them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle.static import InputSpec

from oarlock.api import hints
from oarlock.api.engine import Engine
from oarlock.api.specs import FunctionSpec, argument_leaves, as_specs, is_free, specs_in
from oarlock.capture.breaks import ConversionError
from oarlock.capture.state.inputs import Request
from oarlock.capture.whole import WholeCall, WholeTrace, trace_whole
from oarlock.graph import Graph, Symbol, TensorType, Value
from oarlock.host import eager
from oarlock.ops.inference.probing import stopping_before_unsafe_kernels


class NamedInput(NamedTuple):
    name: str
    value: Value


class Weight(NamedTuple):
    tensor: Any
    value: Value


@dataclass(frozen=True)
class SpecTrace:
    graph: Graph
    inputs: list[NamedInput]  # One for each spec.
    weights: list[Weight]  # Every other tensor that the graph reads.
    structure: Any  # Of the result. See `capture.whole`.
    changed: list[Any]  # The tensors whose new contents are the last results of the graph.
    writes: dict[Value, Value]  # The new contents of the inputs that are written to.
    whole: WholeTrace

    @property
    def outputs(self) -> dict[str, Value]:
        results = self.graph.body.results[: len(self.graph.body.results) - len(self.changed)]
        return {output_name(position): value for position, value in enumerate(results)}


def output_name(position: int) -> str:
    return f"output_{position}"


def trace_from_specs(
    function: Any,
    instance: Any,
    spec: FunctionSpec,
    input_spec: Sequence[Any],
    keywords: dict[str, Any] | None = None,
    for_saving: bool = False,
    examples: Sequence[InputSpec] = (),
) -> SpecTrace:
    """Traces the function as one graph, in which every size that the specs leave open is free."""
    bound = () if instance is None else (instance,)
    nest = tuple(input_spec), keywords or {}
    _refuse_hidden_inputs(nest, for_saving)
    declared, name = list(specs_in(nest)), getattr(spec.dygraph_function, "__name__", "main")

    def attempt(candidate: hints.Candidate) -> hints.Attempt[SpecTrace | ConversionError]:
        args, kwargs = hints.made_up_arguments(nest, candidate, for_saving)
        given = [x for x in argument_leaves((args, kwargs)) if isinstance(x, paddle.Tensor)]
        free_axes = {
            id(tensor): frozenset(axis for axis, size in enumerate(wanted.shape) if is_free(size))
            for tensor, wanted in zip(given, declared, strict=True)
        }
        request = Request(
            {},
            free_axes,
            spec.positional_names,
            name,
            sizes_are_free=True,
            least_size=0 if for_saving else 1,
            hint_oracle=candidate.oracle,
        )
        try:
            traced = trace_whole(WholeCall(function, (*bound, *args), kwargs, request))
        except ConversionError as error:
            return hints.Attempt(candidate, error, error.cause)
        return hints.Attempt(candidate, _described(traced, given, declared), None)

    attempts = hints.search(hints.for_specs(nest, examples, for_saving), attempt)
    candidate, outcome, _ = attempts[0]
    if isinstance(outcome, SpecTrace):
        return outcome
    largest = max(attempts, key=lambda refused: refused.candidate.elements).refusal
    if outcome.cause.name == "raises":
        args, kwargs = hints.made_up_arguments(nest, candidate, for_saving)
        _raise_eagers_error(spec, function, (*bound, *args), kwargs)
    elif largest and largest.name == "raises":
        outcome.add_note(f"That was with small inputs. With larger ones: {largest}")
    raise outcome


def _raise_eagers_error(spec: FunctionSpec, function: Any, args: Any, kwargs: Any) -> None:
    """Makes the call on made-up inputs, up to the first kernel that may not survive them."""
    try:
        # Zeros may lead to an index that kills eager, as after a mask that picks nothing.
        with stopping_before_unsafe_kernels():
            Engine.index_checking(spec).run(function, args, kwargs)
    except Exception as error:
        error.add_note(
            "The inputs were zeros made from the input_spec, with a large size for None."
        )
        raise


def _refuse_hidden_inputs(nest: Any, for_saving: bool) -> None:
    """Refuses a container that no example can be put in. Its tensors would be saved as weights."""
    for leaf in argument_leaves(nest):
        if isinstance(leaf, list | tuple | dict):
            items = list(leaf.values() if isinstance(leaf, dict) else leaf)
            if any(specs_in(as_specs(items) if for_saving else items)):
                raise TypeError(
                    f"inputs cannot be nested in a {type(leaf).__name__}:"
                    " give an input_spec of plain lists, tuples and dicts"
                )


def _described(traced: WholeTrace, given: list[Any], declared: list[InputSpec]) -> SpecTrace:
    graph = traced.graph
    values = dict(zip(map(id, traced.tensors), graph.body.params, strict=True))
    results = graph.body.results[len(graph.body.results) - len(traced.changed) :]
    contents = dict(zip(map(id, traced.changed), results, strict=True))
    writes = {values[id(x)]: contents[id(x)] for x in given if id(x) in contents}
    inputs = []
    for position, (tensor, spec) in enumerate(zip(given, declared, strict=True)):
        if id(tensor) not in values:  # Inside a list or a dict, and never read.
            values[id(tensor)] = graph.add_input(_type_of(spec))
        value = values.pop(id(tensor))
        plain = value.name if value.name and value.name.isidentifier() else f"input_{position}"
        inputs.append(NamedInput(spec.name or plain, value))
    weights = [Weight(x, values[id(x)]) for x in traced.tensors if id(x) in values]
    return SpecTrace(graph, inputs, weights, traced.structure, traced.changed, writes, traced)


def _type_of(spec: InputSpec) -> TensorType:
    shape = tuple(Symbol(2).size if is_free(size) else size for size in spec.shape)
    dtype = eager.dtype_of(spec.dtype)
    assert dtype is not None
    return TensorType(dtype, shape)
