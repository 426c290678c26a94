"""What compiling a graph gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock.graph import Graph, Node
from oarlock.ops.calls import call


@dataclass(frozen=True)
class Program:
    """A compiled graph. `run(*inputs)` gives fresh tensors, or None if the inputs do not fit."""

    run: Callable[..., tuple[Any, ...] | None]
    lowered: Graph
    llvm_ir: str
    seconds: dict[str, float]
    backward: Callable[[], list["Program"]] = list  # Compiles one for each node of the tape.
    replayed_because: str | None = None  # Why it runs on Paddle's kernels, unasked.

    @property
    def host_calls(self) -> list[Node]:
        return [node for node in self.lowered.body.walk() if node.op is call]
