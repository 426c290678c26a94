"""Keeps writes to NumPy arrays right.

A write that cannot be made once, while tracing, meets a read-only array and becomes a break. A view
that the guards take is one of a copy, so code that writes must take its views for real.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state.aliasing import memory_owner
from oarlock.capture.state.context import Context


def refuse_write(ctx: Context, writer: str) -> Exception:
    if not ctx.speculation_log.has("writes-arrays"):
        ctx.speculation_log.restart("writes-arrays")
    return Unsupported("outside-state", f"`{writer}` writes to an array")


def viewed_by(result: Any, traced_arrays: list[Any], arguments: Any) -> list[Any]:
    """Those of the trace's own arrays of which the result of a call holds a new view."""
    if not traced_arrays:
        return []
    given = set(map(id, _arrays_in(arguments)))
    owners = {id(memory_owner(array)) for array in _arrays_in(result) if id(array) not in given}
    return [array for array in traced_arrays if id(memory_owner(array)) in owners]


def note_views(ctx: Context, viewed: list[Any], varies: bool) -> None:
    if ctx.speculation_log.has("writes-arrays"):
        raise Unsupported("outside-state", "a view is taken of an array that may be written")
    if varies:  # Each call takes this view of a copy, which a later write would not reach.
        for array in viewed:
            array.flags.writeable = False
            ctx.aliases.varying_views.append(memory_owner(array))


def _arrays_in(nest: Any) -> list[Any]:
    arrays: list[Any] = []
    map_arrays(arrays.append, nest)
    return arrays


def works_on_copies(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether a call failed only because it may not write to its arrays."""
    args, kwargs = map_arrays(np.copy, (args, kwargs))
    try:
        with np.errstate(all="raise", under="ignore"):
            function(*args, **kwargs)
    except Exception:
        return False
    return True


def read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def map_arrays(change: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) in (list, tuple):
        return type(nest)(map_arrays(change, item) for item in nest)
    if type(nest) is dict:
        return {key: map_arrays(change, item) for key, item in nest.items()}
    return change(nest) if type(nest) is np.ndarray else nest
