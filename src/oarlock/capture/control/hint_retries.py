"""Handles a kernel that, under a fork, refuses sizes that were only hints."""

from oarlock.capture.breaks import GuessRefused, Unsupported
from oarlock.capture.control.tree import Path, Split, ancestors
from oarlock.capture.state.context import Context, Refused
from oarlock.graph import Condition, sizes

_MOST_GUESSES = 4


def _against_hints(path: Path) -> list[Condition]:
    """The conditions that hold on this path, but not for the hints."""
    splits = ancestors(path)
    children: list[Path | Split] = [path, *splits]
    return [
        split.condition if split.likely else split.condition.negated()
        for child, split in zip(children, splits, strict=False)
        if split.condition and split.children.index(child) != split.likely
    ]


def guess_again(ctx: Context, path: Path) -> bool:
    """Under `if count > 100`, sizes from data are taken to be large enough from now on."""
    for condition in _against_hints(path) if path.guesses < _MOST_GUESSES else ():
        hints = {symbol: symbol.hint for symbol in sizes.symbols_in(condition)}
        guessed = hints.keys() - {*ctx.graph.body.binds, *ctx.inputs.symbol_origins}
        for power in range(1, 16):
            larger = {symbol: max(symbol.hint, 1) << power for symbol in guessed}
            if condition.evaluate(hints | larger):
                for symbol, hint in larger.items():
                    symbol.expect(hint)
                path.guesses += 1
                return True
    return False


def raises_surely(path: Path, cause: Unsupported) -> bool:
    """A kernel may refuse only the guessed sizes, or a trip that the hints have no row for."""
    if isinstance(cause, Refused):  # It is some path behind this one that raises.
        return False
    is_guess = isinstance(cause, GuessRefused) and not _against_hints(path)
    return not is_guess and not any(split.is_of_iterator for split in ancestors(path))
