"""The hooks by which `explain`, `verify` and `distributed` watch an engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from oarlock.capture.breaks import Break
from oarlock.capture.segments import Trace
from oarlock.graph import Graph, Node
from oarlock.ops.execution import BoundCall

Run: TypeAlias = Callable[..., Any]


class Observer:
    """An observer that does nothing. The wrappers are made while compiling, so it costs no call."""

    def compiling(self) -> AbstractContextManager[object]:
        return nullcontext()

    def see_fallback(self, cause: Break) -> None:
        """Is told why a call is about to run eagerly."""

    def wrap_call(self, node: Node, call: BoundCall) -> BoundCall:
        return call

    def wrap_graph(self, graph: Graph, run: Run) -> Run:
        return run

    def wrap_segment(self, traced: Trace, segment: Run) -> Run:
        return segment
