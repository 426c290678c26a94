"""Keeps Python's cycle collector from taking much of a compilation's time."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 200_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the GC threshold: graphs are many objects, and a full pass walks Paddle's too."""
    usual = gc.get_threshold()[0]
    is_raised = 0 < usual < _ALLOCATIONS
    try:
        if is_raised:
            gc.set_threshold(_ALLOCATIONS)
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == _ALLOCATIONS:
            gc.set_threshold(usual)
