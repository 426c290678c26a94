"""The join of an `if` or a `loop` node: phis that merge the values of its two predecessors."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from oarlock.capture.state import numbers
from oarlock.capture.state.context import Context
from oarlock.capture.state.speculation import Site
from oarlock.graph import (
    Block,
    DType,
    ListType,
    Polynomial,
    Size,
    Symbol,
    TensorType,
    Type,
    Value,
    sizes,
)
from oarlock.ops import primitives as p

_T = TypeVar("_T")
NOTHING: Any = object()
"""The placeholder for a value that a predecessor lacks, and never reads."""
_INT = TensorType(DType.INT64, ())


class Predecessor:
    """A predecessor of a join: a block, and the definitions that go out of scope after it."""

    def __init__(self, ctx: Context, block: Block, is_open: bool = False) -> None:
        """What an `is_open` block defines stays in scope."""
        self.ctx, self.block, self.is_open = ctx, block, is_open
        self._defined: set[Any] = {*block.params, *block.binds}
        self._scanned = 0

    def defines(self, items: Iterable[Any]) -> bool:
        if self.is_open:
            return False
        for node in self.block.nodes[self._scanned :]:
            self._defined.update(node.outputs, node.binds)
        self._scanned = len(self.block.nodes)
        return not self._defined.isdisjoint(items)

    def emit(self, make: Callable[..., _T], *args: Any) -> _T:
        with self.ctx.builder.inside(self.block):
            return make(*args)


@dataclass(frozen=True)
class Phi:
    """A phi: `merged` is one of `sources`, by predecessor. None is one where it is dead."""

    sources: tuple[Value | None, Value | None]
    merged: Value


class Join:
    """A join of two predecessors, with its phis for values and for sizes."""

    def __init__(self, ctx: Context, site: Site, first: Predecessor, second: Predecessor) -> None:
        self.ctx, self.site, self.sides = ctx, site, (first, second)
        self.phis: dict[Any, Phi] = {}
        self.symbols: dict[tuple[Size | None, Size | None], Symbol] = {}
        self.likely: int | None = None  # The side that the hints of the sizes take, if they tell.
        self.is_widened = False  # The second side has a form that the first has not.

    @property
    def is_back_edge(self) -> bool:
        """Whether the sides are the start of a loop's body and its end."""
        return self.sides[0].block is self.sides[1].block

    def on_each_side(
        self, make: Callable[[Any], _T], a: Any, b: Any
    ) -> tuple[_T | None, _T | None]:
        """Applies `make` to each value in its predecessor's block. NOTHING gives None."""
        first, second = self.sides
        return (
            None if a is NOTHING else first.emit(make, a),
            None if b is NOTHING else second.emit(make, b),
        )

    def defines(self, items: Collection[Any]) -> bool:
        return any(side.defines(items) for side in self.sides)

    def _is_shared(self, pair: tuple[Any, Any], parts: Callable[[Any], Iterable[Any]]) -> bool:
        given = [
            (side, item) for side, item in zip(self.sides, pair, strict=True) if item is not None
        ]
        is_same = len(given) == 1 or pair[0] == pair[1]
        return is_same and not any(side.defines(parts(item)) for side, item in given)

    def size(self, a: Size | None, b: Size | None) -> Size:
        given = [size for size in (a, b) if size is not None]
        if self._is_shared((a, b), sizes.symbols_in):
            return given[0]
        if (a, b) not in self.symbols:
            low = min(sizes.bounds(size)[0] for size in given)
            # What a loop already carries keeps its hint, or it would grow with every pass.
            is_carried = isinstance(a, Polynomial) and a.symbol is not None
            if self.is_back_edge:  # All the rest move on by one trip.
                is_carried = is_carried and self.sides[0].defines(sizes.symbols_in(a))
            hinted = given[:1] if is_carried else given
            if self.likely is not None and len(given) == 2:  # So that the hints fit one another.
                hinted = [given[self.likely]]
            hint = max(map(sizes.hint, hinted))
            self.symbols[a, b] = Symbol(hint, min(low, 1) if low >= 0 else -math.inf)
        return self.symbols[a, b].size

    def value(self, a: Value | None, b: Value | None, key: Any = None) -> Value:
        given = [value for value in (a, b) if value is not None]
        if self._is_shared((a, b), lambda value: (value,)):
            return given[0]
        key = key or (a, b)
        if key not in self.phis:
            name = next((value.name for value in given if value.name), None)
            self.phis[key] = Phi((a, b), Value(self._type(a, b), name=name))
        return self.phis[key].merged

    def _type(self, a: Value | None, b: Value | None) -> Type:
        given = [value for value in (a, b) if value is not None]
        shapes = [(None,) * given[0].rank if v is None else v.type.shape for v in (a, b)]
        pairs = list(zip(*shapes, strict=True))
        if isinstance(given[0].type, TensorType):
            return TensorType(given[0].dtype, tuple(self.size(*pair) for pair in pairs))
        # The sizes of no tensors at all say nothing.
        filled = [v for v in given if not (v.node and v.node.op is p.empty_list)] or given
        shape = []
        for axis in range(len(pairs)):
            axis_sizes = {value.type.shape[axis] for value in filled}
            size = axis_sizes.pop()
            shape.append(None if axis_sizes or self.defines(sizes.symbols_in(size)) else size)
        return ListType(given[0].dtype, tuple(shape))

    def mark(self) -> tuple[int, int]:
        return len(self.phis), len(self.symbols)

    def roll_back(self, mark: tuple[int, int]) -> None:
        tables: tuple[dict[Any, Any], ...] = (self.phis, self.symbols)
        for table, length in zip(tables, mark, strict=True):
            while len(table) > length:
                table.popitem()

    def finish(self) -> None:
        """Decides which symbols the shapes of the phis bind, and which need an int output."""
        self.merged = [phi.merged for phi in self.phis.values()]
        in_shapes = sizes.symbols_in([value.type.shape for value in self.merged])
        self.shape_symbols = tuple(s for s in self.symbols.values() if s in in_shapes)
        self.carriers = {s: Value(_INT) for s in self.symbols.values() if s not in in_shapes}
        self.outputs = [*self.merged, *self.carriers.values()]

    def sources(self, side: int) -> list[Value]:
        """The values that one predecessor gives for `outputs`."""
        values = {phi.merged: phi.sources[side] for phi in self.phis.values()}
        given = {symbol: pair[side] for pair, symbol in self.symbols.items()}
        return self.sides[side].emit(self.fill, values, given)

    def fill(
        self, values: dict[Value, Value | None], given: dict[Symbol, Size | None]
    ) -> list[Value]:
        """Values for `outputs`, with fillers where none is given."""
        least: dict[Symbol, Size] = {s: int(max(s.low, 0)) for s in self.symbols.values()}
        known = least | {symbol: size for symbol, size in given.items() if size is not None}
        filled = []
        for merged in self.merged:
            value, type = values.get(merged), merged.type
            if value is None and isinstance(type, ListType):
                value = p.empty_list(type)
            elif value is None:
                shape = tuple(sizes.substitute(size, known) for size in merged.shape)
                value = p.undefined(TensorType(type.dtype, shape))
            filled.append(value)
        numbers.bind_symbols(self.ctx, sizes.symbols_in(list(known.values())))
        return [*filled, *(p.size_value(known[symbol]) for symbol in self.carriers)]

    def bind_carriers(self) -> None:
        for symbol, value in self.carriers.items():
            p.bind_size(value, symbol)


def add_node(
    ctx: Context, op: Any, inputs: Any, outputs: list[Value], blocks: Any, binds: Any
) -> None:
    """Adds a node whose outputs were made before it."""
    node = ctx.builder.add(op, inputs, [], blocks=blocks, binds=binds)
    node.outputs = outputs
    for value in outputs:
        value.node = node
