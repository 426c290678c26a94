"""The engine that `verify` compiles with, which can be watched."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from oarlock.api.engine import Engine
from oarlock.capture.segments import Trace
from oarlock.graph import Graph, Node
from oarlock.ops.execution import BoundCall, calls_watched
from oarlock.runtime.program import Program


class Observer:
    """A listener that is shown each host call and each graph, once it has run."""

    def see_call(self, node: Node, inputs: list[Any], symbols: Any, outputs: list[Any]) -> None:
        pass

    def see_graph(self, graph: Graph, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        pass


class ComparableEngine(Engine):
    observer: Observer | None = None

    def _program(self, traced: Trace) -> Program:
        graph, observer = traced.graph, self.observer
        with calls_watched(self._watch) if observer else contextlib.nullcontext():
            program = super()._program(traced)
        if observer is None:
            return program

        def run(*inputs: Any) -> Any:
            if (results := program.run(*inputs)) is not None:
                observer.see_graph(graph, inputs, results)
            return results

        return dataclasses.replace(program, run=run)

    def _watch(self, node: Node, bound: BoundCall) -> Callable[..., list[Any]]:
        def run(inputs: list[Any], symbols: Any) -> list[Any]:
            outputs = bound(inputs, symbols)
            if self.observer:
                self.observer.see_call(node, inputs, symbols, outputs)
            return outputs

        return run
