"""Which axis each item of a subscript addresses."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.ops.operands import Operand


def is_mask(item: Any) -> bool:
    """Whether the item is a tensor, array or value of booleans."""
    return str(getattr(item, "dtype", "")).endswith("bool")


def is_everything(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool | np.bool_):
        return 0
    return len(item.shape) if is_mask(item) else 1


def addressed_axes(subscript: Any, rank: int) -> Iterator[tuple[int, Any]]:
    """Each item with the first axis that it addresses. `...` and the axes left over become `:`."""
    items = _items(subscript)
    rest = [slice(None)] * (rank - sum(map(_axes_taken, items)))
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    axis = 0
    for item in (*items[:at], *rest, *items[at + 1 :]):
        yield axis, item
        axis += _axes_taken(item)


def _picks(item: Any) -> bool:
    """Whether the item is an operand, array or value with axes."""
    return len(getattr(item.value if isinstance(item, Operand) else item, "shape", ())) > 0


def _items(subscript: Any) -> Sequence[Any]:
    return subscript if isinstance(subscript, tuple) else (subscript,)


def slices_in(subscript: Any) -> list[slice]:
    return [item for item in _items(subscript) if isinstance(item, slice)]


def gives_a_view(subscript: Any) -> bool:
    def copies(item: Any) -> bool:
        is_flag = is_mask(item.value if isinstance(item, Operand) else item)
        return is_flag or isinstance(item, bool | list | tuple | range) or _picks(item)

    return not any(map(copies, _items(subscript)))


def picks_after_new_axis(subscript: Any) -> bool:
    """Whether a tensor follows `None`. Eager then differs from NumPy, and may write astray."""
    items = _items(subscript)
    first = next((i for i, item in enumerate(items) if item is None), len(items))
    return any(map(_picks, items[first:]))


def picks_from_reversed(subscript: Any) -> bool:
    """Whether a tensor index is beside a reversed slice. Eager may then read out of bounds."""
    is_reversed = any(type(item.step) is int and item.step < 0 for item in slices_in(subscript))
    return is_reversed and any(map(_picks, _items(subscript)))
