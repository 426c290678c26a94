"""From a captured graph to something that runs."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

from oarlock.artifact.format import Artifact
from oarlock.codegen.compiler import compile_native, timed
from oarlock.codegen.cpu.expand import expand, expand_for_autodiff, tile_attention
from oarlock.codegen.cpu.target import chosen_target
from oarlock.graph import Graph
from oarlock.host import abi
from oarlock.host.collectives import keeping_receipts
from oarlock.host.eager import rewinding_on_failure
from oarlock.ops import primitives as p
from oarlock.ops.calls import call, call_of, communicates
from oarlock.runtime.compiled import Program
from oarlock.runtime.dropout_masks import DRAW_MASKS
from oarlock.runtime.graph_cache import cached
from oarlock.runtime.loading import load
from oarlock.runtime.replay import replay
from oarlock.runtime.training import Training
from oarlock.transforms.autodiff import NotDifferentiable, taped_results, without_autograd
from oarlock.transforms.dead_code import keep_unread_failures
from oarlock.transforms.dropout import with_drawn_masks
from oarlock.transforms.freezing import fold_constants, with_constants
from oarlock.transforms.lower import lower
from oarlock.transforms.rewriting import run_passes
from oarlock.transforms.simplify import simplify

Backend: TypeAlias = Literal["native", "paddle"]


def compile_graph(
    graph: Graph, backend: Backend = "native", frozen: Mapping[int, Any] | None = None
) -> Program:
    """Compiles a graph. Off the CPU, or if its gradient is no graph, it runs on Paddle's kernels.

    `frozen` has tensors by the position of an input. Native code may keep their present values.
    """
    program = _compile_for(backend, graph, frozen)
    if any(node.op is call and call_of(node).op.is_ordered for node in graph.body.walk()):
        program = replace(program, run=rewinding_on_failure(program.run))
    if communicates(graph.body.nodes):
        return replace(program, run=keeping_receipts(program.run))
    return program


def _compile_for(backend: Backend, graph: Graph, frozen: Mapping[int, Any] | None) -> Program:
    if backend == "paddle" or any(x.device != "cpu" for x in graph.inputs):
        return Program(replay(graph), graph, "", {})
    if missing := abi.first_missing(abi.OBJECTS, abi.TENSORS):
        return Program(replay(graph), graph, "", {}, replayed_because=str(missing))
    checked = run_passes(graph, keep_unread_failures)
    try:
        return _compile_frozen(checked, frozen) if frozen else _compile_natively(checked)
    except NotDifferentiable as reason:
        return Program(replay(graph), graph, "", {}, replayed_because=str(reason))


def _compile_natively(graph: Graph) -> Program:
    graph = run_passes(graph, partial(with_drawn_masks, draw=DRAW_MASKS))
    if not taped_results(graph):
        return _compile_forward(_without_autograd(graph))
    if missing := abi.first_missing(abi.PYLAYERS, abi.LEAVES):
        raise NotDifferentiable(str(missing))
    training = Training(graph, chosen_target(), _compile_natively)
    forward, seconds = training.forward, training.seconds | training.forward.seconds
    return replace(forward, run=training.run, seconds=seconds, backward=training.backward_programs)


def _compile_frozen(graph: Graph, weights: Mapping[int, Any]) -> Program:
    if taped_results(graph):
        return _compile_natively(graph)
    graph = _without_autograd(graph)
    lowered = lower(graph)
    program = _compile_forward(with_constants(graph, _worth_copying(lowered, weights)), folds=True)
    # The graph that was compiled would keep the copies of the weights alive.
    return replace(program, run=_while_alive(program.run, weights.values()), lowered=lowered)


def _worth_copying(lowered: Graph, weights: Mapping[int, Any]) -> dict[int, p.Array]:
    """Copies of the weights to freeze. Host calls need the tensor, and tables gain nothing."""
    nodes = (node for node in lowered.body.walk() if node.op in (call, p.gather))
    whole = {value for node in nodes for value in node.inputs}
    params = lowered.body.params
    return {i: tensor.numpy() for i, tensor in weights.items() if params[i] not in whole}


def _while_alive(run: Callable[..., Any], weights: Iterable[Any]) -> Callable[..., Any]:
    """Wraps `run` so that deleting a weight frees it and its copies, and refuses later calls."""
    held = [run]
    watchers = [weakref.ref(tensor, lambda _: held.clear()) for tensor in weights]

    def run_if_alive(*inputs: Any) -> Any:
        for function in held:
            return function(*inputs)
        watchers.clear()  # Until now this function has kept them alive.
        return None

    return run_if_alive


def _without_autograd(graph: Graph) -> Graph:
    return without_autograd(graph, partial(expand_for_autodiff, target=chosen_target()))


def _compile_forward(graph: Graph, folds: bool = False) -> Program:
    seconds: dict[str, float] = {}
    target, folding = chosen_target(), [fold_constants] if folds else []

    def make() -> tuple[Graph, Artifact]:
        with timed(seconds, "lower"):
            lowered = run_passes(graph, lower, partial(expand, target=target))
        with timed(seconds, "simplify"):
            lowered = run_passes(
                lowered, simplify, *folding, partial(tile_attention, target=target)
            )
        return lowered, compile_native(lowered, target, seconds)

    # What is folded holds weights, which are not to be stored.
    lowered, compiled = make() if folds else cached(f"code for {target}", graph, make)
    with timed(seconds, "link"):
        run = load(compiled)
    return Program(run, lowered, compiled.llvm_ir, seconds)
