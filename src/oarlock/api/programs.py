"""A compiled function as one program, under the names that Paddle gives to its parts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.static import InputSpec

from oarlock.api.specs import FunctionSpec, examples, specs_in
from oarlock.capture.breaks import ConversionError
from oarlock.capture.state.context import Request
from oarlock.capture.whole import WholeTrace, trace_whole
from oarlock.formats.export.preparing import is_used
from oarlock.graph import Graph, Symbol, TensorType, Value, format_graph
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.ops.calls import leaves
from oarlock.transforms.dead_code import remove_dead_code


@dataclass(frozen=True)
class Variable:
    """An input, a weight or an output of a program. A free size is -1 in its `shape`."""

    name: str
    value: Value

    @property
    def shape(self) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in self.value.shape]

    @property
    def dtype(self) -> Any:
        return eager.PADDLE_DTYPES[self.value.dtype]

    def __repr__(self) -> str:
        return f"Variable({self.name!r}, {self.shape}, {self.value.dtype})"


@dataclass(frozen=True, repr=False)
class MainProgram:
    graph: Graph
    weights: dict[str, Any]
    inputs: list[Variable]

    def state_dict(self, mode: str = "all", scope: Any = None) -> dict[str, Any]:
        """The weights by name: the live ones, or those that `scope` holds."""
        if scope is not None and not isinstance(scope, host.Scope):
            raise TypeError(f"scope must be a paddle.static.Scope, not {type(scope).__name__}")
        if not isinstance(mode, str):
            raise TypeError(f"mode must be a str, not {type(mode).__name__}")
        if mode not in ("all", "param", "opt"):
            raise ValueError(f"mode must be 'all', 'param' or 'opt', not {mode!r}")
        if mode == "opt":
            return {}
        if scope is None:
            return dict(self.weights)
        found = {name: scope.find_var(name) for name in self.weights}
        missing = [name for name, variable in found.items() if variable is None]
        if (
            missing and scope is not paddle.static.global_scope()
        ):  # That one stands for the live ones.
            raise ValueError(f"the scope has no variable {missing[0]!r}")
        return {
            name: self.weights[name] if own is None else own.get_tensor()
            for name, own in found.items()
        }

    def clone(self, for_test: bool = False) -> "MainProgram":
        return dataclasses.replace(self)

    def global_block(self) -> "MainProgram":
        return self

    def var(self, name: str) -> Variable:
        """The input of this name."""
        for variable in self.inputs:
            if variable.name == name:
                return variable
        raise ValueError(f"the program has no input {name!r}")

    def _prune(self, targets: Any) -> "MainProgram":
        """What these outputs need. PaddleDetection learns from it which inputs to save."""
        # Each reading of `outputs` traces anew, so they are known by their names.
        results = {_output_name(i): value for i, value in enumerate(self.graph.body.results)}
        body = dataclasses.replace(
            self.graph.body, results=[results[target.name] for target in leaves(targets)]
        )
        graph = remove_dead_code(dataclasses.replace(self.graph, body=body))
        twins = dict(zip(body.params, graph.body.params, strict=True))
        inputs = [Variable(own.name, twins[own.value]) for own in self.inputs]
        return MainProgram(graph, self.weights, [x for x in inputs if is_used(x.value, graph)])

    def __repr__(self) -> str:
        return format_graph(self.graph)


@dataclass(frozen=True)
class ConcreteProgram:
    main_program: MainProgram
    inputs: list[Variable]
    outputs: list[Variable]
    parameters: tuple[list[Any], list[Variable]]  # Every other tensor that the graph reads.
    structure: Any  # Of the result. See `capture.whole`.
    function: Any
    changed: list[Any]  # The tensors whose new contents are the last results of the graph.


def concrete_program(
    function: Any,
    instance: Any,
    spec: FunctionSpec,
    input_spec: Sequence[Any],
    keywords: dict[str, Any] | None = None,
    for_saving: bool = False,
) -> ConcreteProgram:
    """Traces `function` from specs alone, with every size free that they leave open."""
    bound = () if instance is None else (instance,)
    keywords = keywords or {}
    name = getattr(spec.dygraph_function, "__name__", "main")
    failures: list[tuple[int, ConversionError, Callable[[], Any]]] = []
    for args, kwargs in examples((tuple(input_spec), keywords), for_saving):
        given = [x for x in leaves((args, kwargs)) if isinstance(x, paddle.Tensor)]
        declared = list(specs_in((input_spec, keywords)))
        free_axes = {
            id(tensor): frozenset(axis for axis, n in enumerate(own.shape) if n in (None, -1))
            for tensor, own in zip(given, declared, strict=True)
        }
        request = Request({}, free_axes, spec.positional_names, name, sizes_are_free=True)
        try:
            traced = trace_whole(function, (*bound, *args), kwargs, request)
        except ConversionError as error:
            size = sum(int(tensor.size) for tensor in given)
            failures.append((size, error, functools.partial(function, *bound, *args, **kwargs)))
            continue
        return _described(traced, given, declared, spec)
    # A size that was too small for the model says less than what a larger one met.
    vagueness = {"autograd-state": 1, "raises": 2}
    _, failure, run_eagerly = min(
        failures, key=lambda f: (vagueness.get(f[1].cause.name, 0), -f[0])
    )
    if failure.cause.name == "raises":
        try:
            run_eagerly()
        except Exception as error:
            error.add_note(
                "The inputs were zeros made from the input_spec, with a large size for None."
            )
            raise
    largest = max(failures, key=lambda f: f[0])[1].cause
    if largest.name == "raises" and failure.cause.name != "raises":
        failure.add_note(f"That was with small inputs. With larger ones: {largest}")
    raise failure


def _described(
    traced: WholeTrace, given: list[Any], declared: list[InputSpec], spec: FunctionSpec
) -> ConcreteProgram:
    graph = traced.graph
    values = {
        id(tensor): value for tensor, value in zip(traced.tensors, graph.body.params, strict=True)
    }
    inputs = []
    for position, (tensor, own) in enumerate(zip(given, declared, strict=True)):
        if id(tensor) not in values:  # Inside a list or a dict, and never read.
            values[id(tensor)] = graph.add_input(_type_of(own))
        value = values.pop(id(tensor))
        plain = value.name if value.name and value.name.isidentifier() else f"input_{position}"
        inputs.append(Variable(own.name or plain, value))
    weights = [tensor for tensor in traced.tensors if id(tensor) in values]
    described = [Variable(tensor.name, values[id(tensor)]) for tensor in weights]
    results = graph.body.results[: len(graph.body.results) - len(traced.changed)]
    outputs = [Variable(_output_name(i), value) for i, value in enumerate(results)]
    program = MainProgram(graph, {tensor.name: tensor for tensor in weights}, inputs)
    parameters = weights, described
    return ConcreteProgram(
        program,
        inputs,
        outputs,
        parameters,
        traced.structure,
        spec.dygraph_function,
        traced.changed,
    )


def _output_name(position: int) -> str:
    return f"output_{position}"


def _type_of(spec: InputSpec) -> TensorType:
    shape = tuple(Symbol(2, low=1).size if n in (None, -1) else n for n in spec.shape)
    dtype = eager.dtype_of(spec.dtype)
    assert dtype is not None
    return TensorType(dtype, shape)
