"""The policy for hints: the numbers at which a trace types the sizes that it cannot know.

Those are the free axes of a spec, and sizes that depend on data. A hint never changes an answer,
since whatever a trace assumes of one is guarded. But a kernel may refuse it: `x[x > 0]` with the
hint 3 does not reshape to `[-1, 4]`. So `api.hints` traces at one candidate after another:

1. Placeholders, which cost nothing: `UNKNOWN_SIZE_HINT`, and the first of `FREE_SIZES`.
2. The user's values: the sizes and elements of the real call, or else the sizes of example inputs.
3. With no real call, the other `FREE_SIZES`, and `DIVISIBLE_HINT` if a size from data is refused.

All other made-up sizes derive from those: for an arm that the hints do not take, and for probes.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from oarlock.graph import sizes
from oarlock.graph.sizes import Condition, Polynomial, Size, Symbol

Hints: TypeAlias = Mapping[Symbol, int]

UNKNOWN_SIZE_HINT = 3  # For a size or an int that depends on data.
DIVISIBLE_HINT = 840  # A multiple of every number up to 8.
# For a free first axis, and for other free axes. Images start large: a map that the strides have
# shrunk to one pixel would have the trace assume that it always is.
FREE_SIZES = ((4, 4), (32, 32), (96, 96), (224, 224))
FREE_IMAGE_SIZES = ((4, 96), (4, 224), (32, 32), (4, 4))
SAMPLE_SIZES = (32, 224, 640, 2)  # For trial runs of a loaded model, whose first axis is 1.
GROWTHS = (8, 8)  # Of the hints in an arm, where no test says how large a kernel wants them.
FAR = 32  # Beyond a stride.
MOST_ELEMENTS = 2**26  # That other hints may give a tensor. Free axes multiply.
_DOUBLINGS = [2**power for power in range(1, 41)]
_NEARBY = 64


def scaled(symbols: Iterable[Symbol], factor: int) -> dict[Symbol, int]:
    """Larger hints. Sizes that must stay equal, or multiples of something, survive scaling."""
    return {symbol: max(symbol.hint, 1) * factor for symbol in symbols}


def spread(symbols: Iterable[Symbol], step: int) -> dict[Symbol, int]:
    """Larger hints, which tell apart the symbols that have the same."""
    return {symbol: symbol.hint + step * i for i, symbol in enumerate(symbols, 1)}


def doubled_until(wanted: Condition, symbols: Collection[Symbol]) -> Hints | None:
    """The first doubling that meets `wanted`, if it is small enough to make up."""
    ladder = (scaled(symbols, factor) for factor in _DOUBLINGS[:15])
    return next((hints for hints in ladder if hold_at([wanted], hints)), None)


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

    ladder = (max(start, 1) * factor for factor in _DOUBLINGS)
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
