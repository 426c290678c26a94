"""Bounds on ints that vary. Python's ints grow where the int64 of a graph would wrap.

Every int of a trace fits an int64. Where an operation on them cannot be shown to keep that so,
guards bound its operands, Python computes it, or the graph checks it.
"""

import math
from collections.abc import Callable, Mapping

from oarlock.capture.guards.guard_set import Guards, Origin
from oarlock.graph import Graph, Polynomial, Shape, Size, Symbol, sizes

INT64_MAX = 2**63 - 1
LIMIT = 2**63 - 2**52
"""The bound that a graph checks a result against. It leaves room for 2**36 unchecked steps."""
STEP = 2**16
_MOST_ELEMENTS = 2**42  # Of a tensor.
_LIMITS = [2**bits for bits in range(56, 0, -8)]  # Few, so that expressions share their guards.
_HEADROOM = 256  # An int that is near its limit would soon fail the guard.


class IntBounds:
    """How large the ints of a trace may be."""

    def __init__(
        self, guards: Guards, graph: Graph, origins: Mapping[Symbol, Callable[[], Origin]]
    ) -> None:
        self.guards, self.graph, self.origins = guards, graph, origins
        self._magnitudes: dict[Symbol, int] = {}  # Known bounds on absolute values.
        self._shapes: set[frozenset[Symbol]] = set()  # The symbols of each shape that was read.
        self.has_wide_ints = False  # Any other symbol may be near the limit of an int64.

    def stays_small(self, size: Size) -> bool:
        """Whether a size fits, given guards that it adds on outside ints. Sizes go by hints."""
        symbols = sorted(sizes.symbols_in(size), key=lambda symbol: symbol.serial)
        outside = [symbol for symbol in symbols if symbol.low == -math.inf]
        hints = {symbol: abs(symbol.hint) for symbol in symbols}
        for limit in _LIMITS:
            if _largest(size, hints | dict.fromkeys(outside, limit)) < 2**63:
                break
        else:
            return False
        if any(hints[symbol] * _HEADROOM > limit for symbol in outside):
            return False
        for symbol in outside:
            code, path = self.origins[symbol]()
            self._magnitudes[symbol] = min(limit, self._magnitudes.get(symbol, limit))
            self.guards.require(f"{-limit} <= {code} <= {limit}", f"abs({path}) <= {limit}")
        return True

    def note_bound(self, size: Size | None, bound: int) -> None:
        """Records a bound on the absolute value of each symbol in the size."""
        self._magnitudes |= dict.fromkeys(sizes.symbols_in(size), bound)

    def note_shape(self, shape: Shape) -> None:
        symbols = (size.symbol for size in shape if isinstance(size, Polynomial))
        self._shapes.add(frozenset(symbol for symbol in symbols if symbol and symbol.low >= 0))

    def magnitude(self, size: Size, unknown: int | None = None) -> int:
        """A bound on the absolute value. `unknown` is that of a symbol which nothing bounds."""
        unknown = unknown or (2**63 if self.has_wide_ints else LIMIT)
        symbols = sizes.symbols_in(size)
        limits = {symbol: self._magnitudes.get(symbol, unknown) for symbol in symbols}
        if not symbols:
            return _largest(size, limits)
        shapes = [*self._shapes, *(sizes.symbols_in(x.type.shape) for x in self.graph.body.params)]
        axes = symbols.intersection(frozenset().union(*shapes))
        bound = _largest(size, limits | dict.fromkeys(axes, _MOST_ELEMENTS))
        # The sizes of one tensor cannot all be large at once.
        is_of_one = any(axes <= shape for shape in shapes)
        if is_of_one and all(_degree(size, axis) == 1 for axis in axes):
            return min(bound, _largest(size, limits | dict.fromkeys(axes, 1)) * _MOST_ELEMENTS)
        return bound

    def divides_safely(self, quotient: Size, dividend: Size) -> bool:
        """Whether the normal form of a quotient divides nothing that may have wrapped."""
        terms = quotient.terms if isinstance(quotient, Polynomial) else ()
        divisions = [x for atoms, _ in terms for x in atoms if isinstance(x, sizes.Compound)]
        sides = {side for division in divisions for side in (division.left, division.right)}
        return all(side == dividend or self.magnitude(side) <= INT64_MAX for side in sides)


def _degree(size: Size, symbol: Symbol) -> int:
    """How fast the size may grow with the symbol."""

    def of_atom(atom: sizes.Atom) -> int:
        if isinstance(atom, Symbol):
            return atom is symbol
        return max(_degree(atom.left, symbol), _degree(atom.right, symbol))

    return 0 if isinstance(size, int) else max(sum(map(of_atom, atoms)) for atoms, _ in size.terms)


def _largest(size: Size, limits: dict[Symbol, int]) -> int:
    """A bound on the magnitude of the size, which is at least 2**63 if that of a part is."""
    if isinstance(size, int):
        return abs(size)
    return sum(
        abs(coefficient) * math.prod(_largest_atom(atom, limits) for atom in monomial)
        for monomial, coefficient in size.terms
    )


def _largest_atom(atom: sizes.Atom, limits: dict[Symbol, int]) -> int:
    if isinstance(atom, Symbol):
        return max(limits[atom], 1)
    left, right = _largest(atom.left, limits), _largest(atom.right, limits)
    if atom.kind == "floordiv" and isinstance(atom.right, int) and max(left, right) < 2**63:
        return left // right + 1
    return max(left, right)
