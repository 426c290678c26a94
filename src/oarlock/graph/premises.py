"""Path conditions: what is known of sizes inside a branch arm, and the hints that it has there.

Under `if n > 100`, ops are typed at n = 104, while the code around it is typed at n = 4.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock.graph import sizes
from oarlock.graph.sizes import Condition, Size, Symbol


@dataclass(frozen=True, eq=False)
class Premises:
    """The tests on sizes that lead to an arm, and the hints that differ there."""

    conditions: tuple[Condition, ...] = ()
    hints: Mapping[Symbol, int] = field(default_factory=dict)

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
