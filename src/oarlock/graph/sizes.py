"""Sizes: integers, or polynomials over symbols that stand for sizes known only at run time."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Symbol:
    """An unknown integer within `low..high`. `hint` is a value that it may well take."""

    hint: int
    low: float = 0
    high: float = math.inf
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def size(self) -> Polynomial:
        return _from_atom(self)

    def expect(self, hint: int) -> None:
        """Corrects the hint, before anything has relied on it."""
        object.__setattr__(self, "hint", hint)

    def __repr__(self) -> str:
        return f"s{self.serial}"


@dataclass(frozen=True)
class Compound:
    """What a polynomial cannot express. Division rounds down, as in Python."""

    kind: Literal["floordiv", "min", "max"]
    left: Size
    right: Size

    def __repr__(self) -> str:
        return _format_atom(self, repr)


Atom: TypeAlias = Symbol | Compound
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products in normal form, so `==` means "equal for every value of the symbols"."""

    terms: tuple[tuple[Monomial, int], ...]

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if this is nothing more than one."""
        match self.terms:
            case (((Symbol() as only,), 1),):
                return only
        return None

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(a + b, key=repr)), m * n) for a, m in self.terms for b, n in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} has no truth value; ask the builder whether it holds")

    def __repr__(self) -> str:
        return format_size(self, repr)


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True)
class Condition:
    """The claim `size == 0`, `size != 0` or `size >= 0`."""

    size: Size
    relation: Literal["==", "!=", ">="]

    def negated(self) -> Condition:
        if self.relation == ">=":
            return Condition(-self.size - 1, ">=")
        return Condition(self.size, "!=" if self.relation == "==" else "==")

    def decided(self) -> bool | None:
        """The answer, if the ranges of the symbols settle it."""
        low, high = bounds(self.size)
        if self.relation == ">=":
            return True if low >= 0 else False if high < 0 else None
        if low == high == 0 or low > 0 or high < 0:
            return (low == high == 0) == (self.relation == "==")
        return None

    def evaluate(self, values: Mapping[Symbol, int] | None = None) -> bool:
        """The answer for the given values of the symbols, or else for their hints."""
        size = hint(self.size) if values is None else evaluate(self.size, values)
        return {"==": size == 0, "!=": size != 0, ">=": size >= 0}[self.relation]

    def __repr__(self) -> str:
        return f"{self.size} {self.relation} 0"


def equal(a: Size, b: Size) -> Condition:
    return Condition(a - b, "==")


def at_least(a: Size, b: Size) -> Condition:
    return Condition(a - b, ">=")


def minimum(a: Size, b: Size) -> Size:
    if (ordered := at_least(b, a).decided()) or at_least(a, b).decided():
        return a if ordered else b
    return _from_atom(Compound("min", *sorted((a, b), key=repr)))


def maximum(a: Size, b: Size) -> Size:
    if (ordered := at_least(a, b).decided()) or at_least(b, a).decided():
        return a if ordered else b
    return _from_atom(Compound("max", *sorted((a, b), key=repr)))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def fold(size: Size, leaf: Callable[[Symbol], Any], compounds: Mapping[str, Any]) -> Any:
    """Computes a size with any kind of number that has `+` and `*`."""
    total: Any = 0
    for monomial, coefficient in _terms(size):
        term: Any = coefficient
        for atom in monomial:
            if isinstance(atom, Symbol):
                term = term * leaf(atom)
            else:
                left, right = (fold(side, leaf, compounds) for side in (atom.left, atom.right))
                term = term * compounds[atom.kind](left, right)
        total = total + term
    return total


_ON_INTEGERS = {"floordiv": operator.floordiv, "min": min, "max": max}
_ON_SIZES = {"floordiv": operator.floordiv, "min": minimum, "max": maximum}


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    return size if isinstance(size, int) else fold(size, values.__getitem__, _ON_INTEGERS)


def hint(size: Size) -> int:
    return size if isinstance(size, int) else fold(size, lambda s: s.hint, _ON_INTEGERS)


def substitute(size: Size, sizes: Mapping[Symbol, Size]) -> Size:
    return size if isinstance(size, int) else fold(size, lambda s: sizes.get(s, s.size), _ON_SIZES)


def symbols_in(item: object) -> set[Symbol]:
    """The symbols of every size in a nest of tuples, lists, dicts, slices and conditions."""
    symbols: set[Symbol] = set()
    pending = [item]
    for part in pending:
        if type(part) is int:
            continue
        if isinstance(part, (tuple, list)):
            pending += part
        elif type(part) is Symbol:
            symbols.add(part)
        elif type(part) is Polynomial:
            for monomial, _ in part.terms:
                pending += monomial
        elif type(part) is Compound:
            pending += part.left, part.right
        elif type(part) is Condition:
            pending.append(part.size)
        elif type(part) is slice:
            pending += part.start, part.stop, part.step
        elif isinstance(part, dict):
            pending += part.values()
    return symbols


def bounds(size: Size) -> tuple[float, float]:
    """An interval that holds every value of the size."""
    if isinstance(size, int):
        return size, size
    low: float = 0
    high: float = 0
    for monomial, coefficient in size.terms:
        span: tuple[float, float] = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in _atom_bounds(atom)]
            span = min(corners), max(corners)
        low, high = low + span[0], high + span[1]
    return low, high


def format_size(size: Size, name: Callable[[Symbol], str]) -> str:
    """The size as a Python expression."""
    parts = []
    for monomial, coefficient in _terms(size):
        factors = [_format_atom(atom, name) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        parts.append(("- " if coefficient < 0 else "+ ") + " * ".join(factors))
    text = " ".join(parts) or "+ 0"
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


def _format_atom(atom: Atom, name: Callable[[Symbol], str]) -> str:
    if isinstance(atom, Symbol):
        return name(atom)
    left, right = format_size(atom.left, name), format_size(atom.right, name)
    if atom.kind != "floordiv":
        return f"{atom.kind}({left}, {right})"
    return "({} // {})".format(*(f"({side})" if " " in side else side for side in (left, right)))


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    (a, b), (c, d) = bounds(atom.left), bounds(atom.right)
    if atom.kind != "floordiv":
        pick = min if atom.kind == "min" else max
        return pick(a, c), pick(b, d)
    if c == d and c > 0:
        return (a if math.isinf(a) else a // c), (b if math.isinf(b) else b // c)
    return (0, b) if a >= 0 and c >= 0 else (-math.inf, math.inf)


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), size),) if size else ()


def _from_atom(atom: Atom) -> Polynomial:
    return Polynomial((((atom,), 1),))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if all(not monomial for monomial, _ in kept):
        return kept[0][1] if kept else 0
    return Polynomial(tuple(sorted(kept, key=lambda term: (-len(term[0]), repr(term[0])))))


def _floordiv(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if isinstance(divisor, int) and divisor > 0:
        terms = dict(_terms(dividend))
        constant = terms.pop((), 0)
        match list(terms.items()):
            case [((Compound("floordiv", inner, int(first)),), 1)] if first > 0:
                return _floordiv(inner + constant * first, first * divisor)
        if terms and not 0 <= constant < divisor:  # One form for (n + 1) // 2 and (n - 1) // 2 + 1.
            whole = constant // divisor
            return whole + _floordiv(dividend - whole * divisor, divisor)
    # (q * d + r) // d == q + r // d for any integer q, so take out all that divides exactly.
    quotient: Size = 0
    lead, scale = _terms(divisor)[0]
    for monomial, coefficient in _terms(dividend):
        rest = list(monomial)
        if coefficient % scale or any(rest.count(atom) < lead.count(atom) for atom in lead):
            continue
        for atom in lead:
            rest.remove(atom)
        quotient = quotient + _collect([(tuple(rest), coefficient // scale)])
    remainder = dividend - quotient * divisor
    if remainder == 0:
        return quotient
    if len(_terms(divisor)) > 1:
        quotient, remainder = 0, dividend
    if isinstance(remainder, int) and isinstance(divisor, int):
        return quotient + remainder // divisor
    return quotient + _from_atom(Compound("floordiv", remainder, divisor))
