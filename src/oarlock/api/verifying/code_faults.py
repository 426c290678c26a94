"""Finds the op whose generated code is wrong, by holding it against Paddle's kernel."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.api.observer import Observer, Run
from oarlock.api.verifying.comparing import (
    Elements,
    gradient_elements,
    jittered,
    mismatches,
    probe_loss,
    sensitivity,
)
from oarlock.capture.state.effects import take_log
from oarlock.graph import (
    Block,
    Builder,
    Graph,
    Input,
    Location,
    Node,
    Polynomial,
    TensorType,
    sizes,
)
from oarlock.host import eager
from oarlock.ops.calls import attribute_key, call, called_name, map_nest
from oarlock.ops.execution import BoundCall
from oarlock.runtime.program import compile_graph

Check = Callable[[Sequence[Any]], str | None]


class Culprit(NamedTuple):
    op: str
    location: Location | None
    evidence: str


def op_name(node: Node) -> str:
    name = called_name(node) or node.op.name
    return name.removeprefix("Tensor.").removesuffix("_dygraph").strip("_")


class Listener(Observer):
    """An observer that is shown each host call and each graph, once it has run."""

    def see_call(self, node: Node, inputs: list[Any], symbols: Any, outputs: list[Any]) -> None:
        pass

    def see_graph(self, graph: Graph, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        pass

    def wrap_call(self, node: Node, call: BoundCall) -> BoundCall:
        def watched(inputs: list[Any], symbols: Any) -> list[Any]:
            outputs = call(inputs, symbols)
            self.see_call(node, inputs, symbols, outputs)
            return outputs

        return watched

    def wrap_graph(self, graph: Graph, run: Run) -> Run:
        def watched(*inputs: Any) -> Any:
            if (results := run(*inputs)) is not None:
                self.see_graph(graph, inputs, results)
            return results

        return watched


class OpByOp(Listener):
    """Compiles each op alone, and gives it eager's operands, so that no error carries over."""

    def __init__(self) -> None:
        self.culprit: Culprit | None = None
        self._checks: dict[Any, Check] = {}

    def see_call(self, node: Node, inputs: list[Any], symbols: Any, outputs: list[Any]) -> None:
        if self.culprit or call.is_ordered(node):
            return
        tensors = [x if isinstance(x, eager.Tensor) else eager.from_array(x) for x in inputs]
        attrs = map_nest(
            lambda x: sizes.evaluate(x, symbols) if type(x) is Polynomial else x, node.attrs
        )
        pairs = zip([*node.inputs, *node.outputs], [*tensors, *outputs], strict=True)
        types = [TensorType(value.dtype, tuple(x.shape)) for value, x in pairs]
        passed = [Input(None, not x.stop_gradient, eager.device_of(x)) for x in tensors]
        if (key := (attribute_key(attrs), *types, *passed)) not in self._checks:
            graph = Graph()
            params = list(map(graph.add_input, types, passed))
            graph.body.results = (
                Builder(graph).add(call, params, types[len(params) :], attrs).outputs
            )
            self._checks[key] = _check_of(graph)
        if evidence := self._checks[key](tensors):
            self.culprit = Culprit(op_name(node), node.location, f"On its own, {evidence}")


class Bisection(Listener):
    """Bisects a graph for the shortest prefix with a fault that needs several ops, as in fusion."""

    def __init__(self) -> None:
        self.culprit: Culprit | None = None
        self._checks: dict[Graph, Check] = {}

    def see_graph(self, graph: Graph, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if self.culprit or not graph.body.nodes:
            return
        if graph not in self._checks:
            self._checks[graph] = _check_of(graph)
        nodes = graph.body.nodes
        faults = {len(nodes): self._checks[graph](inputs)}

        def is_wrong(count: int) -> bool:
            faults[count] = _check_of(_start_of(graph, count))(inputs)
            return bool(faults[count])

        if faults[len(nodes)]:
            count = bisect.bisect_left(range(len(nodes)), True, lo=1, key=is_wrong)
            evidence = f"Each op is right on its own. In the graph up to this one, {faults[count]}"
            self.culprit = Culprit(op_name(nodes[count - 1]), nodes[count - 1].location, evidence)


def _start_of(graph: Graph, count: int) -> Graph:
    """The first nodes, with what the others read of them as results."""
    body = graph.body
    later = list(Block(nodes=body.nodes[count:]).walk())
    read = {*body.results, *(x for node in later for x in node.inputs)}
    read.update(x for node in later for block in node.blocks for x in block.results)
    made = [x for node in body.nodes[:count] for x in node.outputs]
    results = [x for x in made if x in read and isinstance(x.type, TensorType)]
    start = Block(body.params, body.nodes[:count], results, body.binds)
    inputs = [dataclasses.replace(x, new_contents=None) for x in graph.inputs]
    return Graph(graph.name, start, inputs, graph.conditions)


def _check_of(graph: Graph) -> Check:
    """Says how native code and Paddle's kernels differ on the graph, if they do."""
    try:
        native = compile_graph(graph).run
    except Exception as error:
        problem = f"compiling raises {error!r}"
        return lambda inputs: problem
    replayed = compile_graph(graph, "paddle").run

    def check(inputs: Sequence[Any]) -> str | None:
        def run_jittered(draws: Any) -> dict[str, Elements | str]:
            return _behaviour(graph, replayed, inputs, lambda x: jittered(x, draws))

        wanted, actual = (_behaviour(graph, run, inputs) for run in (replayed, native))
        if not mismatches(wanted, actual, {}):
            return None
        wrong = mismatches(wanted, actual, sensitivity(wanted, run_jittered))
        return next((f"{name} differs: {how}" for name, how in wrong.items()), None)

    return check


def _behaviour(
    graph: Graph,
    run: Callable[..., Any],
    inputs: Sequence[Any],
    copy: Callable[[Any], Any] = lambda x: x.detach().clone(),
) -> dict[str, Elements | str]:
    copies = [
        x if passed.is_number else _as_passed(copy(x), x, passed)
        for x, passed in zip(inputs, graph.inputs, strict=True)
    ]
    observed: dict[str, Elements | str] = {"what is raised": "nothing"}
    try:
        with eager.generators_restored(), eager.grad_mode(True):
            results = {f"result {i}": x for i, x in enumerate(run(*copies) or ())}
            observed |= {name: Elements.of(x) for name, x in results.items()}
            if (loss := probe_loss(results)) is not None:
                loss.backward()
    except Exception:
        return {"what is raised": "an error"}
    finally:
        take_log()
    for i, (x, passed) in enumerate(zip(copies, graph.inputs, strict=True)):
        if passed.requires_grad:
            name = graph.body.params[i].name or f"operand {i}"
            observed[f"the gradient of {name}"] = gradient_elements(x, x.grad)
    return observed


def _as_passed(copy: Any, given: Any, passed: Input) -> Any:
    copy = eager.with_strides(copy, given.strides) if passed.strides else copy
    copy.stop_gradient = not passed.requires_grad
    return copy
