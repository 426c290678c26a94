"""Traces what is to be saved, and names its inputs, weights and outputs."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.nn import Layer
from paddle.static import InputSpec

from oarlock.api.conversion import adopted, to_static
from oarlock.api.inspecting.programs import Variable
from oarlock.api.saving.translated_layer import TranslatedLayer
from oarlock.api.spec_tracing import NamedInput, SpecTrace
from oarlock.api.specs import argument_leaves, as_specs, map_arguments, specs_in
from oarlock.api.static_function import Options, StaticFunction, Unbound
from oarlock.capture.whole import Output, WholeTrace
from oarlock.formats.errors import not_exportable
from oarlock.formats.export.preparing import Traced, is_used
from oarlock.formats.files.writing import file_safe
from oarlock.graph import Graph, Value
from oarlock.host import jit, parallel
from oarlock.transforms.dead_code import remove_dead_code


def unwrapped(target: Any) -> Any:
    if isinstance(target, type) or not callable(target):
        raise TypeError(f"only a Layer or a function can be saved, not {type(target).__name__}")
    return parallel.unwrapped(target)


def compiled_methods(layer: Layer) -> dict[str, StaticFunction]:
    """A Layer's compiled methods by name, looked up without running any of its properties."""
    names = {*vars(layer), *(name for base in type(layer).__mro__ for name in vars(base))}
    methods = {
        name: adopted(getattr(layer, name))
        for name in sorted(names)
        if isinstance(inspect.getattr_static(layer, name), StaticFunction | jit.Decorated)
    }
    return {name: method for name, method in methods.items() if method.class_instance is layer}


def main_function(target: Any) -> StaticFunction:
    """A function, or a Layer's `forward`, compiled apart from the original if need be."""
    function = target.forward if isinstance(target, Layer) else target
    compiled = function if isinstance(function, StaticFunction) else to_static(function)
    if isinstance(target, Layer) and compiled.class_instance is not target:
        options = Options(compiled._engine.spec.input_spec)
        return StaticFunction(Unbound(compiled.dygraph_function), options, target)
    return compiled


@contextmanager
def as_deployed(target: Any) -> Iterator[None]:
    """Sets eval mode, but with gradients, so that the saved model can be fine-tuned."""
    target = adopted(target)
    owner = getattr(target, "class_instance", None) or getattr(target, "__self__", target)
    layers = owner.sublayers(include_self=True) if isinstance(owner, Layer) else []
    modes = [layer.training for layer in layers]
    try:
        for layer in layers:  # A loaded model is the same in both modes, but for its gradients.
            layer.training = isinstance(layer, TranslatedLayer)
        with jit.dynamic_mode(), paddle.enable_grad():
            yield
    finally:
        for layer, mode in zip(layers, modes, strict=True):
            layer.training = mode


class WeightNames:
    """The names of weights: each is unique, and the same in all of a model's programs."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, Any]] = {}
        self._taken: set[str] = set()

    def of(self, tensor: Any) -> str:
        if id(tensor) not in self._names:
            self._names[id(tensor)] = _unused(file_safe(tensor.name), self._taken), tensor
        return self._names[id(tensor)][0]


def _unused(name: str, taken: set[str]) -> str:
    options = (f"{name}_{count}" if count else name for count in range(len(taken) + 1))
    free = next(option for option in options if option not in taken)
    taken.add(free)
    return free


def trace_method(
    function: StaticFunction,
    input_spec: Any,
    names: WeightNames,
    with_hook: bool = False,
    output_spec: Any = None,
    kept_inputs: Sequence[str] | None = None,
    methods: list[WholeTrace] | None = None,
) -> Traced:
    """Traces a method to save. With other `methods`, those may read the weights it changes."""
    layer: Any = function.class_instance
    loaded = None
    if isinstance(layer, TranslatedLayer) and function._engine.name in layer._saved:
        loaded = function._engine.name
        input_spec = layer._input_spec(loaded) if input_spec is None else input_spec
    examples = [x for x in argument_leaves(input_spec) if isinstance(x, paddle.Tensor)]
    input_spec, pruned_to = _spec_to_trace(input_spec, function._engine.spec.input_spec)
    input_spec, keywords = _latest_call(function) if input_spec is None else (input_spec, {})
    program = function._trace(
        as_specs(input_spec), keywords, with_hook, for_saving=True, examples=examples
    )
    if methods is not None:
        methods.append(program.whole)
    outputs = _chosen_outputs(program, output_spec)
    params = program.graph.body.params
    kept = pruned_to if kept_inputs is None else kept_inputs
    weights = {names.of(tensor): (params.index(value), tensor) for tensor, value in program.weights}
    taken, inputs = set(weights), {}
    for name, value in _in_paddles_order(program.inputs, [input_spec, keywords]):
        inputs[_unused(name, taken)] = params.index(value)
    written = {
        name: program.writes[params[position]]
        for name, position in inputs.items()
        if params[position] in program.writes and (kept is None or name in kept)
    }
    graph, states = _with_results(program, outputs, list(written.values()), methods is None)
    if kept is not None:
        inputs = _pruned(inputs, kept, graph)
    labels = [f"fetch_name_{position}" for position in range(len(outputs))]
    if loaded is not None and not with_hook:
        labels = [layer._output_spec(loaded)[position].name for position in outputs]
    labels = [_unused(label, taken) for label in labels]
    return Traced(
        graph, inputs, weights, labels, [names.of(tensor) for tensor in states], list(written)
    )


def _pruned(inputs: dict[str, int], kept: Sequence[str], graph: Graph) -> dict[str, int]:
    for name in set(kept) - inputs.keys():
        raise ValueError(f"the model has no input {name!r}, only {', '.join(inputs)}")
    for name, position in inputs.items():
        if name not in kept and is_used(graph.body.params[position], graph):
            raise ValueError(f"the input {name!r} cannot be left out: the outputs need it")
    return {name: position for name, position in inputs.items() if name in kept}


def _with_results(
    program: SpecTrace, outputs: list[int], written: list[Value], is_alone: bool
) -> tuple[Graph, list[Any]]:
    """The graph of these outputs, and of the weights that it changes and a later call reads.

    The new contents of the inputs that are `written` come last.
    """
    source = program.graph
    params = {id(tensor): value for tensor, value in program.weights}
    changes = list(zip(program.changed, source.body.results[len(program.outputs) :], strict=True))
    changes = [(tensor, value) for tensor, value in changes if id(tensor) in params]
    states: list[tuple[Any, Value]] = [] if is_alone else changes
    while True:
        results = [source.body.results[i] for i in outputs] + [value for _, value in states]
        body = dataclasses.replace(source.body, results=results + written)
        graph = remove_dead_code(dataclasses.replace(source, body=body))
        twins = dict(zip(source.body.params, graph.body.params, strict=True))
        read = [(x, v) for x, v in changes if is_used(twins[params[id(x)]], graph)]
        if len(read) <= len(states):
            break
        states = read
    for tensor, value in states:
        if value.type != params[id(tensor)].type:
            reason = f"`{params[id(tensor)].name}` is kept between calls, and changes its shape"
            raise not_exportable(reason, value.node.location if value.node else None)
    return graph, [tensor for tensor, _ in states]


def _latest_call(function: StaticFunction) -> tuple[Any, dict[str, Any]]:
    if function._engine.calls:
        return function._engine.calls[-1].arguments()
    if inspect.signature(function.dygraph_function).parameters:
        name = function._engine.name
        raise ValueError(f"`{name}` has no input_spec and has not been called, so give it one")
    return (), {}


def _spec_to_trace(given: Any, declared: Any) -> tuple[Any, list[str] | None]:
    """The spec to trace, and the inputs to keep if `given` names only some declared ones."""
    if given is None:
        return declared, None
    if not isinstance(given, list | tuple):
        raise TypeError(f"input_spec must be a list or a tuple, not {type(given).__name__}")
    specs, every = list(specs_in(as_specs(given))), list(specs_in(declared))
    named = {spec.name: spec for spec in specs}
    if len(specs) < len(every) and None not in named and named.keys() <= {x.name for x in every}:
        merged = map_arguments(
            lambda x: named.get(x.name, x) if type(x) is InputSpec else x, declared
        )
        return merged, list(named)
    # Example tensors do not take back a size that the decorator left free.
    are_examples = not any(isinstance(leaf, InputSpec) for leaf in argument_leaves(given))
    return declared if specs and are_examples and len(specs) == len(every) else given, None


def _sorted_leaves(nest: Any) -> list[Any]:
    """The leaves of a nest, with a dict's in the order of its keys, as Paddle flattens it."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest, key=lambda key: (type(key).__name__, key))]
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in _sorted_leaves(item)]
    return [nest]


def _in_paddles_order(inputs: list[NamedInput], input_spec: Any) -> list[NamedInput]:
    count = itertools.count()
    nest = map_arguments(
        lambda x: next(count) if isinstance(x, InputSpec) else None, as_specs(input_spec)
    )
    return [inputs[position] for position in _sorted_leaves(nest) if position is not None]


def _chosen_outputs(program: SpecTrace, output_spec: Any) -> list[int]:
    """The positions of the outputs to save, among the results of the graph."""
    every = [leaf.index for leaf in _sorted_leaves(program.structure) if isinstance(leaf, Output)]
    if not every:
        raise ValueError(f"`{program.graph.name}` returns no tensor to save")
    if output_spec is None:
        return every
    if not isinstance(output_spec, list | tuple) or not output_spec:
        raise TypeError("output_spec must be a list of positions, or of `forward.outputs`")
    by_name = {name: position for position, name in enumerate(program.outputs)}
    chosen = []
    for wanted in output_spec:
        if isinstance(wanted, Variable) and wanted.name in by_name:
            chosen.append(by_name[wanted.name])
        elif type(wanted) is int and -len(every) <= wanted < len(every):
            chosen.append(every[wanted])
        elif isinstance(wanted, paddle.Tensor) and len(output_spec) == len(every):
            return every
        else:
            shown = wanted if isinstance(wanted, int) else type(wanted).__name__
            raise ValueError(
                f"output_spec takes positions below {len(every)} and `forward.outputs`, not {shown}"
            )
    return chosen
