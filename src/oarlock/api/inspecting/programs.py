"""A compiled function as one program, under the names that Paddle gives to its parts."""

import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

import paddle

from oarlock.api.spec_tracing import SpecTrace, output_name
from oarlock.api.specs import specs_in
from oarlock.formats.export.preparing import is_used
from oarlock.graph import Graph, Value, format_graph
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.ops.calls import leaves
from oarlock.transforms.dead_code import remove_dead_code

weight_watchers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The Layers, by id, whose `_note_listed` is told of the weights that a program lists."""


@dataclass(frozen=True)
class DeclaredSpec:
    """A function's parameters but for `self`, and the `input_spec` for them."""

    dygraph_function: Any
    args_name: list[str]
    input_spec: tuple[Any, ...] | None

    @property
    def flat_input_spec(self) -> list[Any] | None:
        return None if self.input_spec is None else list(specs_in(self.input_spec))


@dataclass(frozen=True)
class Variable:
    """An input, a weight or an output of a program. A free size is -1 in its `shape`."""

    name: str
    _value: Value

    @property
    def shape(self) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in self._value.shape]

    @property
    def dtype(self) -> Any:
        return eager.PADDLE_DTYPES[self._value.dtype]

    def __repr__(self) -> str:
        return f"Variable({self.name!r}, {self.shape}, {self._value.dtype})"


@dataclass(frozen=True, repr=False)
class MainProgram:
    _graph: Graph
    _weights: dict[str, Any]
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
            return dict(self._weights)
        variables = {name: scope.find_var(name) for name in self._weights}
        missing = [name for name, variable in variables.items() if variable is None]
        if missing and scope is not paddle.static.global_scope():  # Which stands for the live ones.
            raise ValueError(f"the scope has no variable {missing[0]!r}")
        return {
            name: self._weights[name] if variable is None else variable.get_tensor()
            for name, variable in variables.items()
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
        results = {output_name(i): value for i, value in enumerate(self._graph.body.results)}
        body = dataclasses.replace(
            self._graph.body, results=[results[target.name] for target in leaves(targets)]
        )
        graph = remove_dead_code(dataclasses.replace(self._graph, body=body))
        twins = dict(zip(body.params, graph.body.params, strict=True))
        inputs = [Variable(x.name, twins[x._value]) for x in self.inputs]
        return MainProgram(graph, self._weights, [x for x in inputs if is_used(x._value, graph)])

    def __repr__(self) -> str:
        return format_graph(self._graph)


@dataclass(frozen=True)
class ConcreteProgram:
    main_program: MainProgram
    inputs: list[Variable]
    outputs: list[Variable]
    parameters: tuple[list[Any], list[Variable]]  # Every other tensor that the graph reads.
    function: Any


def concrete_program(traced: SpecTrace, function: Any) -> ConcreteProgram:
    inputs = [Variable(name, value) for name, value in traced.inputs]
    outputs = [Variable(name, value) for name, value in traced.outputs.items()]
    weights = [tensor for tensor, _ in traced.weights]
    for reference in weight_watchers.valuerefs():
        if (layer := reference()) is not None:
            layer._note_listed(weights)
    described = [Variable(tensor.name, value) for tensor, value in traced.weights]
    program = MainProgram(traced.graph, {tensor.name: tensor for tensor in weights}, inputs)
    return ConcreteProgram(program, inputs, outputs, (weights, described), function)
