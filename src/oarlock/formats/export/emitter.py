"""What the writers of all formats share: walking a graph, and computing its sizes at run time."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, Generic, TypeVar

import numpy as np

from oarlock.formats.errors import not_exportable
from oarlock.formats.export.preparing import Traced
from oarlock.graph import (
    Block,
    Condition,
    DType,
    Graph,
    Node,
    Polynomial,
    Size,
    Symbol,
    TensorType,
    Value,
    sizes,
)
from oarlock.ops import primitives as p
from oarlock.ops.calls import call
from oarlock.ops.operands import Scalar
from oarlock.ops.registry import Declined

Handle = TypeVar("Handle")

INT = TensorType(DType.INT64, ())
FLAG = TensorType(DType.BOOL, ())
_COMPOUNDS = {"floordiv": p.floor_divide, "min": p.minimum, "max": p.maximum}
_OFTEN_UNUSED = (p.broadcast, p.reshape, p.undefined)


class Emitter(Generic[Handle]):
    """The base of the writers. A subclass writes each step, or raises Declined if it cannot.

    A handle is a value in that format.
    """

    primitives: Mapping[Any, Callable[..., Handle]]
    """Functions of the emitter, the node and the handles of its inputs."""

    def __init__(self, traced: Traced) -> None:
        self.size_names = traced.size_names()
        self.handles: dict[Value, Handle] = {}
        self._sizes: ChainMap[Size | tuple[Any, ...], Handle] = ChainMap()
        self._axes: ChainMap[Size, tuple[Handle, int]] = ChainMap()

    def call(self, node: Node) -> Sequence[Handle]:
        raise NotImplementedError

    def branch(self, node: Node) -> Sequence[Handle]:
        raise NotImplementedError

    def loop(self, node: Node) -> Sequence[Handle]:
        raise NotImplementedError

    def why_declined(self, node: Node) -> str:
        raise NotImplementedError

    def constant(self, array: Any) -> Handle:
        raise NotImplementedError

    def elementwise(self, op: Any, type: TensorType, *operands: Handle) -> Handle:
        raise NotImplementedError

    def axis_size(self, x: Handle, axis: int) -> Handle:
        raise NotImplementedError

    def as_integer(self, x: Value) -> Handle:
        """A tensor of one element as a 0-d int64."""
        raise NotImplementedError

    def stack_integers(self, items: Sequence[Handle]) -> Handle:
        raise NotImplementedError

    def check(self, flag: Handle, message: str) -> None:
        raise NotImplementedError

    @property
    def known_sizes(self) -> tuple[Any, Any]:
        return self._sizes, self._axes

    @contextmanager
    def scope(self, within: tuple[Any, Any] | None = None) -> Iterator[None]:
        """Opens a block's scope. Sizes that are computed inside it are not known after it."""
        outer = self.known_sizes
        self._sizes, self._axes = (known.new_child() for known in within or outer)
        try:
            yield
        finally:
            self._sizes, self._axes = outer

    def define(self, value: Value, handle: Handle) -> None:
        self.handles[value] = handle
        is_source = value.node is None or value.node.op not in _OFTEN_UNUSED or value.node.binds
        if isinstance(value.type, TensorType) and is_source and handle:
            for axis, size in enumerate(value.shape):
                if isinstance(size, Polynomial):
                    self._axes.setdefault(size, (handle, axis))

    def body(self, graph: Graph) -> list[Handle]:
        for condition in graph.conditions:
            self.require(condition)
        return self.block(graph.body)

    def block(self, block: Block) -> list[Handle]:
        for node in block.nodes:
            if node.op is p.loop:  # Read once the sizes that no trip changes.
                used = sizes.symbols_in([inner.attrs for inner in node.blocks[0].walk()])
                for symbol in sorted(used, key=lambda symbol: symbol.serial):
                    if symbol.size in self._axes:
                        self.size(symbol.size)
            try:
                self._emit(node)
            except Declined:
                raise not_exportable(self.why_declined(node), node.location) from None
        return [self.handles[value] for value in block.results]

    def _emit(self, node: Node) -> None:
        if node.op is p.require:
            self.require(node.attrs["condition"])
        elif node.op is p.check:
            self.check(self.handles[node.inputs[0]], node.attrs["message"])
        elif node.op is p.bind_size:
            self._bind(node.binds[0], node.inputs[0])
        elif node.op is p.size_value:
            self.define(node.output, self.size(node.attrs["size"]))
        elif isinstance(node.op, p.Elementwise):
            operands = [self.handles[x] for x in unbroadcast(node.inputs)]
            type = TensorType(node.inputs[0].dtype, node.output.shape)
            self.define(node.output, self.elementwise(node.op, type, *operands))
        else:
            for value, handle in zip(node.outputs, self._translate(node), strict=True):
                self.define(value, handle)

    def _translate(self, node: Node) -> Sequence[Handle]:
        if node.op is call:
            return self.call(node)
        if node.op is p.branch:
            return self.branch(node)
        if node.op is p.loop:
            return self.loop(node)
        if node.op not in self.primitives:
            raise Declined
        return [self.primitives[node.op](self, node, *(self.handles[x] for x in node.inputs))]

    def _bind(self, symbol: Symbol, value: Value) -> None:
        handle = self._sizes[symbol.size] = self.handles[value]
        is_a_size = value.node and value.node.op in (p.size_value, p.list_length, p.branch, p.loop)
        if symbol.low > -np.inf and not is_a_size:
            flag = self.elementwise(p.less_equal, INT, self.size(int(symbol.low)), handle)
            self.check(flag, f"a size that comes from data is below {int(symbol.low)}")

    def require(self, condition: Condition) -> None:
        if condition.decided():
            return
        op = p.less_equal if condition.relation == ">=" else p.equal
        terms = condition.size.terms if isinstance(condition.size, Polynomial) else ()
        below = tuple((atoms, -factor) for atoms, factor in terms if factor < 0)
        left = Polynomial(below) + 0 if below else 0
        right = condition.size + left
        flag = self.elementwise(op, INT, self.size(left), self.size(right))
        if condition.relation == "!=":
            flag = self.elementwise(p.bit_not, FLAG, flag)
        first, second = (sizes.format_size(side, self._name_of) for side in (right, left))
        self.check(flag, f"the model needs {first} {condition.relation} {second}")

    def _name_of(self, symbol: Symbol) -> str:
        return "{}.shape[{}]".format(*self.size_names[symbol]) if symbol in self.size_names else "n"

    def size(self, size: Size) -> Handle:
        """A size as a 0-d int64."""
        if size not in self._sizes:
            self._sizes[size] = self._computed(size)
        return self._sizes[size]

    def _computed(self, size: Size) -> Handle:
        if isinstance(size, int):
            return self.constant(np.array(size, "int64"))
        if size in self._axes:
            return self.axis_size(*self._axes[size])
        terms = []
        for monomial, coefficient in size.terms:
            factors = [self._atom(atom) for atom in monomial]
            factors += [self.size(coefficient)] if coefficient != 1 or not factors else []
            terms.append(reduce(lambda a, b: self.elementwise(p.multiply, INT, a, b), factors))
        return reduce(lambda a, b: self.elementwise(p.add, INT, a, b), terms)

    def _atom(self, atom: sizes.Atom) -> Handle:
        if not isinstance(atom, Symbol):
            operands = self.size(atom.left), self.size(atom.right)
            return self.elementwise(_COMPOUNDS[atom.kind], INT, *operands)
        assert atom.size in self._sizes or atom.size in self._axes, f"nothing gives {atom}"
        return self.size(atom.size)

    def integers(self, items: Sequence[Any]) -> Handle:
        """Sizes, Scalars and tensors of one element, as a vector of int64."""
        if all(isinstance(item, int) for item in items):
            return self.constant(np.array(items, "int64"))
        values = tuple(item.value if isinstance(item, Scalar) else item for item in items)
        if values not in self._sizes:
            self._sizes[values] = self.stack_integers(
                [self.as_integer(x) if isinstance(x, Value) else self.size(x) for x in values]
            )
        return self._sizes[values]


def unbroadcast(operands: Sequence[Value]) -> list[Value]:
    """The operands as they were before broadcasting, for an op that does it itself."""
    shape = operands[0].shape
    sources = [_source(x) for x in operands]
    padded = [(1,) * (len(shape) - x.rank) + x.shape for x in sources]
    is_covered = max(x.rank for x in sources) == len(shape) and all(
        size == 1 or any(dims[axis] != 1 for dims in padded) for axis, size in enumerate(shape)
    )
    return sources if is_covered else [operands[0], *sources[1:]]


def _source(x: Value) -> Value:
    if x.node and x.node.op is p.broadcast:
        x = x.node.inputs[0]
    if x.node and x.node.op is p.reshape:
        inner = x.node.inputs[0]
        if (1,) * (x.rank - inner.rank) + inner.shape == x.shape:
            return inner
    return x
