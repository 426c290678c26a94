"""Path conditions: what is known of sizes inside a branch arm, and hints that take that arm.

Under `if n > 100`, ops are typed at n = 104, while the code around it is typed at n = 4.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from oarlock.graph import sizes
from oarlock.graph.sizes import Condition, Polynomial, Size, Symbol

Hints: TypeAlias = Mapping[Symbol, int]

_NEARBY = 64
_LARGEST = 2**40


@dataclass(frozen=True, eq=False)
class Premises:
    """The tests on sizes that lead to an arm, and the hints that differ there."""

    conditions: tuple[Condition, ...] = ()
    hints: Hints = field(default_factory=dict)

    def imply(self, condition: Condition) -> bool:
        if not self.conditions or condition in self.conditions:
            return bool(self.conditions)
        narrowed = {symbol: self._narrowed(symbol) for symbol in sizes.symbols_in(condition)}
        try:
            size = sizes.substitute(condition.size, narrowed)
        except ZeroDivisionError:
            return False
        return Condition(size, condition.relation).decided() is True

    def _narrowed(self, symbol: Symbol) -> Size:
        """A size with the range that the symbol has here."""
        low, high = symbol.low, symbol.high
        for known in self.conditions:
            if isinstance(offset := known.size - symbol.size, int):
                value, is_lower = -offset, True
            elif isinstance(offset := known.size + symbol.size, int):
                value, is_lower = offset, False
            else:
                continue
            if known.relation == "==":
                return value
            if known.relation == "!=":
                low, high = low + (low == value), high - (high == value)
            elif is_lower:
                low = max(low, value)
            else:
                high = min(high, value)
        return int(low) if low == high else Symbol(symbol.hint, low, high).size


def holds_unless_empty(condition: Condition) -> bool:
    """Whether it is sure to hold if each symbol that may be 0 is at least 1."""
    symbols = [symbol for symbol in sizes.symbols_in(condition) if symbol.low == 0]
    return Premises(tuple(sizes.at_least(symbol.size, 1) for symbol in symbols)).imply(condition)


def value_at(size: Size, hints: Hints) -> int:
    """The size, if these hints replace those of their symbols."""
    return sizes.evaluate(size, {s: hints.get(s, s.hint) for s in sizes.symbols_in(size)})


def hold_at(conditions: Sequence[Condition], hints: Hints) -> bool:
    try:
        return all(s.low <= hint <= s.high for s, hint in hints.items()) and all(
            Condition(value_at(c.size, hints), c.relation).evaluate() for c in conditions
        )
    except ZeroDivisionError:
        return False


def hints_meeting(wanted: Condition, kept: Sequence[Condition]) -> Hints | None:
    """Other hints, near the present ones, for which `wanted` holds and `kept` still do."""
    symbols = sorted(sizes.symbols_in(wanted), key=lambda symbol: -symbol.serial)
    groups = [_tied_to([symbol], kept) for symbol in symbols]
    for group in [*groups, _tied_to(symbols, kept)] if symbols else ():
        for value in _values_to_try(wanted, group):
            if hold_at([wanted, *kept], hints := dict.fromkeys(group, value)):
                return hints
    return None


def _tied_to(symbols: Collection[Symbol], conditions: Sequence[Condition]) -> set[Symbol]:
    """The symbols, and those of the same hints that equations join to them."""
    group, hints = set(symbols), {symbol.hint for symbol in symbols}
    equations = [sizes.symbols_in(c) for c in conditions if c.relation == "=="]
    while more := {s for e in equations if e & group for s in e - group if s.hint in hints}:
        group |= more
    return group


def _values_to_try(wanted: Condition, group: set[Symbol]) -> Iterator[int]:
    """Candidate hints. One a little past the bound is first: a rest of 0 or 1 is a special case."""
    start = max(symbol.hint for symbol in group)

    def sign(value: int) -> int:
        try:
            size = value_at(wanted.size, dict.fromkeys(group, value))
        except ZeroDivisionError:
            return 0
        return (size > 0) - (size < 0)

    ladder = (max(start, 1) << power for power in range(1, _LARGEST.bit_length()))
    centres = [start]
    if isinstance(wanted.size, Polynomial) and wanted.relation != "!=":
        for far in (next((n for n in ladder if sign(n) != sign(start)), start), 0):
            near = start
            while sign(far) != sign(start) and abs(far - near) > 1:
                middle = (near + far) // 2
                near, far = (middle, far) if sign(middle) == sign(start) else (near, middle)
            if sign(far) != sign(start):
                centres.insert(-1, far)
    for centre in centres:
        if centre > start:
            yield (centre + 6) // 4 * 4
        for distance in range(_NEARBY):
            yield from (centre + distance, centre - distance)
