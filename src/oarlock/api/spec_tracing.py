"""Traces a function as one graph from specs alone, on arguments that are made up to fit them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle.static import InputSpec

from oarlock.api.engine import Engine
from oarlock.api.specs import (
    FunctionSpec,
    argument_leaves,
    as_specs,
    is_free,
    map_arguments,
    specs_in,
)
from oarlock.capture.breaks import ConversionError
from oarlock.capture.state.inputs import Request
from oarlock.capture.whole import WholeCall, WholeTrace, trace_whole
from oarlock.graph import Graph, Symbol, TensorType, Value
from oarlock.host import eager

# Sizes to try for a free first axis, and for other free axes. Images start large: a map that the
# strides have shrunk to one pixel would have the trace assume that it always is.
_EXAMPLE_SIZES = ((4, 4), (32, 32), (96, 96), (224, 224))
_IMAGE_SIZES = ((4, 96), (4, 224), (32, 32), (4, 4))
_MOST_ELEMENTS = 2**27  # Of an example. With many free axes, a large one would fill the memory.

# A size that was too small for the model says less than what a larger one met.
_VAGUENESS = {"autograd-state": 1, "raises": 2}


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


class _TraceFailure(NamedTuple):
    error: ConversionError
    size: int  # Of all the inputs together.
    run: Callable[[], Any]


def output_name(position: int) -> str:
    return f"output_{position}"


def trace_from_specs(
    function: Any,
    instance: Any,
    spec: FunctionSpec,
    input_spec: Sequence[Any],
    keywords: dict[str, Any] | None = None,
    for_saving: bool = False,
) -> SpecTrace:
    """Traces the function as one graph, in which every size that the specs leave open is free."""
    bound = () if instance is None else (instance,)
    nest = tuple(input_spec), keywords or {}
    _refuse_hidden_inputs(nest, for_saving)
    declared, name = list(specs_in(nest)), getattr(spec.dygraph_function, "__name__", "main")
    failures = []
    for args, kwargs in examples(nest, for_saving):
        given = [x for x in argument_leaves((args, kwargs)) if isinstance(x, paddle.Tensor)]
        free_axes = {
            id(tensor): frozenset(axis for axis, size in enumerate(wanted.shape) if is_free(size))
            for tensor, wanted in zip(given, declared, strict=True)
        }
        least = 0 if for_saving else 1
        names = spec.positional_names
        request = Request({}, free_axes, names, name, sizes_are_free=True, least_size=least)
        try:
            traced = trace_whole(WholeCall(function, (*bound, *args), kwargs, request))
        except ConversionError as error:
            # Zeros may lead to an index that kills eager, as after a mask that picks nothing.
            run = functools.partial(Engine.run_on_made_up, spec, function, (*bound, *args), kwargs)
            failures.append(_TraceFailure(error, sum(int(x.size) for x in given), run))
        else:
            return _described(traced, given, declared)
    raise _most_telling(failures)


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


def examples(nest: Any, for_saving: bool = False) -> Iterator[Any]:
    """Arguments that fit the specs, for trying in turn. Only their types matter."""

    def shape_of(spec: Any, sizes: tuple[int, int]) -> tuple[int, ...]:
        return tuple(sizes[axis > 0] if is_free(n) else n for axis, n in enumerate(spec.shape))

    def example(leaf: Any, sizes: tuple[int, int], as_declared: bool) -> Any:
        if not isinstance(leaf, InputSpec):
            return leaf
        tensor = paddle.zeros(shape_of(leaf, sizes), leaf.dtype)
        tensor.stop_gradient = (
            (leaf.stop_gradient and not for_saving)
            or not as_declared
            or not tensor.is_floating_point()
        )
        return tensor

    specs = list(specs_in(nest))
    options = _IMAGE_SIZES if any(len(spec.shape) == 4 for spec in specs) else _EXAMPLE_SIZES
    distinct = {tuple(shape_of(spec, sizes) for spec in specs): sizes for sizes in options}
    counts = {sizes: max(map(math.prod, shapes), default=0) for shapes, sizes in distinct.items()}
    most = max(_MOST_ELEMENTS, min(counts.values()))
    # A spec asks for gradients unless told otherwise, which few models mean.
    # A saved model may be given an input that has them, and must then know where they stop.
    for as_declared in (for_saving, not for_saving):
        for sizes in (option for option, count in counts.items() if count <= most):
            yield map_arguments(
                functools.partial(example, sizes=sizes, as_declared=as_declared), nest
            )


def _most_telling(failures: list[_TraceFailure]) -> Exception:
    """The most informative error among the failures: eager's own, if the trace foresaw one."""
    best = min(failures, key=lambda f: (_VAGUENESS.get(f.error.cause.name, 0), -f.size))
    largest = max(failures, key=lambda f: f.size).error.cause
    if best.error.cause.name == "raises":
        try:
            best.run()
        except Exception as error:
            error.add_note(
                "The inputs were zeros made from the input_spec, with a large size for None."
            )
            return error
    elif largest.name == "raises":
        best.error.add_note(f"That was with small inputs. With larger ones: {largest}")
    return best.error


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
