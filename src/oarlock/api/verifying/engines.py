"""The engine that `verify` compiles with: it draws eager's random numbers, and can be watched."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from oarlock.api.engine import Engine
from oarlock.capture.segments import Trace
from oarlock.graph import Graph, Node, Value
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import Slot, call
from oarlock.ops.collectives import communicates
from oarlock.ops.execution import BoundCall, calls_watched
from oarlock.ops.primitives.elementwise import FLOATS
from oarlock.runtime.program import Program
from oarlock.transforms.rewriting import Rewriter


class Observer:
    """Is shown each host call and each graph, once it has run."""

    def see_call(self, node: Node, inputs: list[Any], symbols: Any, outputs: list[Any]) -> None:
        pass

    def see_graph(self, graph: Graph, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        pass


class ComparableEngine(Engine):
    observer: Observer | None = None

    def _program(self, traced: Trace) -> Program:
        graph, observer = traced.graph, self.observer
        if all(x.device == "cpu" for x in graph.inputs):  # Others run on Paddle's kernels anyway.
            graph = _EagerDraws(graph).run()
        with calls_watched(self._watch) if observer else contextlib.nullcontext():
            program = super()._program(dataclasses.replace(traced, graph=graph))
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


class _EagerDraws(Rewriter):
    """Native dropout has a stream of its own. Here Paddle's kernel draws the mask instead."""

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.op is not call or not call.is_ordered(node) or communicates([node]):
            return self.copy(node)
        # Under another name, no pass takes the kernel over.
        kernel = node.attrs["kernel"]
        attrs = node.attrs | {
            "kernel": dataclasses.replace(kernel, name=f"{kernel.name} (eager's)")
        }
        inputs, types = self.mapped(node.inputs), [x.type for x in node.outputs]
        if kernel.name == "dropout" and inputs[0].dtype in FLOATS:
            x, *others = inputs
            ones = p.broadcast(p.constant(1, x.dtype), x.shape)
            factor, *rest = self.builder.add(call, [ones, *others], types, attrs).outputs
            scaled = self._call("multiply", x, factor)
            return [self._call("where", factor > 0, scaled, ones * 0), *rest]
        return self.builder.add(call, inputs, types, attrs, binds=node.binds).outputs

    def _call(self, name: str, *operands: Value) -> Value:
        """Unlike a primitive, it stays on the tape if the graph is replayed."""
        args = tuple(map(Slot, range(len(operands))))
        attrs = {"kernel": kernel_named(name), "args": args, "kwargs": {}, "results": (0,)}
        return self.builder.add(call, operands, [operands[-1].type], attrs).output
