"""The graph: typed, pure SSA with nested blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.graph.sizes import Condition, Shape, Symbol, symbols_in
from oarlock.graph.types import DType, TensorType, Type

OPS: dict[str, Any] = {}
"""Every op by name. The operators of `Value` look theirs up here."""


class Location(NamedTuple):
    file: str
    line: int
    function: str
    is_recomputed: bool = False  # Under `recompute`, whose results are not to be stored.

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Op:
    """What a node does. `oarlock.ops` defines them all."""

    def __init__(self, name: str) -> None:
        self.name = name
        OPS[name] = self

    def is_ordered(self, node: Node) -> bool:
        """Whether the node must run, in its place, even if nothing uses its results."""
        return any(inner.op.is_ordered(inner) for block in node.blocks for inner in block.nodes)

    def verify(self, node: Node) -> None:
        """Raises TypeError if the node is ill-typed."""

    def describe(self, node: Node, operands: list[str]) -> str:
        attributes = [f"{key}={value!r}" for key, value in node.attrs.items()]
        return f"{self.name}({', '.join(operands + attributes)})"

    def __repr__(self) -> str:
        return self.name


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    if reflected:
        return lambda self, other: OPS[name](other, self)
    return lambda self, other: OPS[name](self, other)


class Value:
    """One SSA value. Its operators add primitives to the current builder; `==` is identity."""

    __slots__ = ("name", "node", "type")
    __array_ufunc__ = None  # A NumPy scalar on the left defers to the reflected operator.

    def __init__(self, type: Type, node: Node | None = None, name: str | None = None) -> None:
        self.type = type
        self.node = node  # None for the parameter of a block.
        self.name = name  # The user's variable, if known.

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        assert isinstance(self.type, TensorType), "a list has no shape"
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__ = _operator("bit_and"), _operator("bit_or")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)

    def __neg__(self) -> Value:
        return OPS["negate"](self)

    def __invert__(self) -> Value:
        return OPS["bit_not"](self)

    def __bool__(self) -> bool:
        raise TypeError("a value of a graph has no truth until the graph runs")

    def __repr__(self) -> str:
        return f"<{self.node.op if self.node else 'parameter'}: {self.type}>"


@dataclass(eq=False, slots=True)
class Node:
    """One use of an op. `binds` are the symbols defined here, each a whole size of an output."""

    op: Op
    inputs: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    binds: tuple[Symbol, ...] = ()
    location: Location | None = None

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def used_symbols(self) -> set[Symbol]:
        """The symbols that the node itself mentions, its blocks aside."""
        shapes = [value.type.shape for value in (*self.inputs, *self.outputs)]
        return symbols_in([*shapes, self.attrs]).difference(self.binds)


@dataclass(eq=False, slots=True)
class Block:
    """A sequence of nodes. They may use the values and symbols of the enclosing blocks."""

    params: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    binds: tuple[Symbol, ...] = ()  # Each is a whole size of a parameter.

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested blocks after the node that holds them."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class Input:
    """What the caller passes for one parameter of a graph, beyond its type."""

    strides: Shape | None = None  # In elements. None is row-major and dense.
    requires_grad: bool = False
    device: str = "cpu"
    is_number: bool = False  # A Python bool, int or float, for a 0-d bool, int64 or float64.
    symbol: Symbol | None = None  # The symbol that an int gives its value to.
    is_written: bool = False  # The caller writes to the tensor once the graph has run.
    # The result that is written to it. A back end may write it last, and then returns the input.
    new_contents: int | None = None
    needs_defined_grad: bool = False  # Unlike a plain leaf, it gets zeros for no gradient.
    is_parameter: bool = False  # An optimizer may overwrite it before the backward pass.


@dataclass(eq=False)
class Graph:
    """A program. It is valid for inputs of its parameters' types that meet its `conditions`."""

    name: str = "main"
    body: Block = field(default_factory=Block)
    inputs: list[Input] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    _added: dict[Value, int] = field(default_factory=dict, init=False, repr=False)

    def add_input(self, type: TensorType, passed: Input | None = None, name: str = "") -> Value:
        """Adds a parameter. Every new symbol in its shape or strides must be a whole size."""
        passed = passed or Input()
        value = Value(type, name=name or None)
        self._added[value] = len(self.inputs)
        self.body.params.append(value)
        self.inputs.append(passed)
        new = symbols_in([type.shape, passed.strides, passed.symbol]) - set(self.body.binds)
        self.body.binds += tuple(sorted(new, key=lambda symbol: symbol.serial))
        return value

    def added_input(self, value: Value) -> Input | None:
        """The `Input` of a parameter that `add_input` gave. None for any other value."""
        position = self._added.get(value)
        return None if position is None else self.inputs[position]


class GraphFailure(Exception):
    """A run-time failure of a graph, such as a failed check or an index out of range.

    Graphs are pure, so the caller may run the same code eagerly and get eager's own outcome.
    Where eager would kill the process, `error` is the exception to raise instead.
    """

    def __init__(
        self, message: str, location: Location | None = None, error: Exception | None = None
    ) -> None:
        super().__init__(message if location is None else f"{message} at {location}")
        self.location = location
        self.error = error
