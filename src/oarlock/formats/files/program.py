"""A program as Paddle's files hold it: ops with numbered operands, and sizes of -1."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from oarlock.graph import DType

ENDLESS = 2**31 - 1  # The end of a slice that has none.
INTERPOLATIONS = [f"{x}_interp" for x in ("nearest", "linear", "bilinear", "trilinear", "bicubic")]
MOST_NESTED_BLOCKS = 64
MOST_NESTED_LOOPS = 16

Release: TypeAlias = tuple[int, ...]
"""A version of Paddle, as in (2, 6, 2)."""
CURRENT: Release = (3, 3)


@dataclass(eq=False)
class Var:
    """A value. A `vector` is a fixed tuple of `items`, and an `array` a list changed in place."""

    dtype: DType = DType.FLOAT32
    shape: tuple[int, ...] = ()
    kind: Literal["tensor", "vector", "array", "other"] = "tensor"
    items: tuple[Var, ...] = ()
    stop_gradient: bool = True


@dataclass(eq=False)
class Operation:
    """An op. Those of Paddle's dialect have bare names, and others ones like `builtin.combine`."""

    name: str
    inputs: list[Var | None]
    outputs: list[Var]
    attrs: dict[str, Any] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)  # How to write each attribute.
    regions: list[Region] = field(default_factory=list)


@dataclass(eq=False)
class Region:
    params: list[Var] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    results: list[Var] = field(default_factory=list)


@dataclass(eq=False)
class PaddleProgram:
    inputs: dict[str, Var] = field(default_factory=dict)
    weights: dict[str, Var] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    outputs: list[tuple[str, Var]] = field(default_factory=list)
    release: Release = CURRENT  # Its ops mean what they did in this one.


def declared_weights(programs: Iterable[PaddleProgram]) -> dict[str, Var]:
    return {name: var for program in programs for name, var in program.weights.items()}


def walk(operations: Sequence[Operation]) -> Iterator[Operation]:
    for operation in operations:
        yield operation
        for region in operation.regions:
            yield from walk(region.operations)


def nesting_problem(operations: Sequence[Operation], depth: int = 0, loops: int = 0) -> str | None:
    if depth > MOST_NESTED_BLOCKS or loops > MOST_NESTED_LOOPS:
        return (
            f"branches and loops nest deeper than the limit of {MOST_NESTED_BLOCKS} blocks,"
            f" of which {MOST_NESTED_LOOPS} may be loops"
        )
    for operation in operations:
        for region in operation.regions:
            inner = loops + (operation.name == "while")
            if problem := nesting_problem(region.operations, depth + 1, inner):
                return problem
    return None
