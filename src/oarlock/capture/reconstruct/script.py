"""The lines that run after the graph, and the results of the graph that they use."""

import abc
from collections.abc import Iterable
from typing import Any

from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicTensor
from oarlock.graph import Value


class Script(abc.ABC):
    def __init__(self, ctx: Context, roots: Iterable[Any]) -> None:
        """The `roots` outlive the segment, as do the effects."""
        self.ctx, self.constant = ctx, ctx.guards.constant
        self.lines: list[str] = []
        self.results: list[Value] = []  # Of the graph, as `r0`, `r1`, ...
        self.needs_gradient = False
        self.named: dict[int, tuple[str, Any]] = {}  # By `id`, with the value to keep that valid.
        self.reached = list(ctx.heap.reachable([*roots, *ctx.heap.roots(), *ctx.effects.events]))
        self.reached_tensors = {x for x in self.reached if type(x) is SymbolicTensor}

    @abc.abstractmethod
    def name(self, value: Any) -> str:
        """An expression for a value's real object, which is valid once the lines have run."""

    @abc.abstractmethod
    def names(self, values: Iterable[Any]) -> str:
        """The inside of a tuple display."""

    def call(self, function: Any, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def output(self, value: Value) -> str:
        self.results.append(value)
        return f"r{len(self.results) - 1}"
