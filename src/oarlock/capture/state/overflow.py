"""Tells whether arithmetic on ints that are known before the call stays within an int64.

Python's ints grow where those of a graph would wrap.
"""

import math

from oarlock.capture.state.context import Context
from oarlock.graph import Size, Symbol, sizes

_LIMITS = [2**bits for bits in range(56, 0, -8)]  # Few, so that expressions share their guards.
_HEADROOM = 256  # An int that is near its limit would soon fail the guard.


def stays_small(ctx: Context, size: Size) -> bool:
    """If it does, guards keep the ints from outside small enough. Sizes go by their hints."""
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
    for code, path in (ctx.symbol_origins[symbol]() for symbol in outside):
        ctx.guards.require(f"{-limit} <= {code} <= {limit}", f"abs({path}) <= {limit}")
    return True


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
