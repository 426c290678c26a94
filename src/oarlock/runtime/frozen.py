"""Runs a program that holds its own copies of weights, for as long as those weights live."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from oarlock.graph import Graph
from oarlock.ops import primitives as p
from oarlock.ops.calls import call


def worth_copying(lowered: Graph, weights: Mapping[int, Any]) -> dict[int, p.Array]:
    """Copies of the weights to freeze. Host calls need the tensor, and tables gain nothing."""
    nodes = (node for node in lowered.body.walk() if node.op in (call, p.gather))
    whole = {value for node in nodes for value in node.inputs}
    params = lowered.body.params
    return {i: tensor.numpy() for i, tensor in weights.items() if params[i] not in whole}


def while_alive(run: Callable[..., Any], weights: Iterable[Any]) -> Callable[..., Any]:
    """Wraps `run` so that deleting a weight frees it and its copies, and refuses later calls."""
    held = [run]
    watchers = [weakref.ref(tensor, lambda _: held.clear()) for tensor in weights]

    def run_if_alive(*inputs: Any) -> Any:
        for function in held:
            return function(*inputs)
        watchers.clear()  # Until now this function has kept them alive.
        return None

    return run_if_alive
