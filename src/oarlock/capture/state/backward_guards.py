"""Backward guards: on what a PyLayer's backward or a hook reads, later in eager than in a trace.

If the same call goes on to change it, the PyLayer or the hook is left to Paddle. If it is changed
after the call, the backward pass raises.
"""

import collections
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from oarlock.capture.breaks import Break
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, layout
from oarlock.capture.state.context import Context, Restart
from oarlock.capture.state.values import SymbolicTensor
from oarlock.host import tape

MEMBERS: Any = object()
"""The key for all that a list, a set, a deque, an array or a storage holds."""

_ACCESSORS = ("__getattr__", "__getitem__", "saved_tensor")
_STALE = (
    "{} has changed since the forward pass, which is when a compiled PyLayer's backward or hook "
    "reads it. Set it before the call, keep it in a tensor that `set_value` changes, or apply the "
    "PyLayer or register the hook in a function marked `force_dynamic`"
)


class Read(NamedTuple):
    """One read. `key` is a dict's key, a class attribute's name, a descriptor or MEMBERS."""

    owner: Any
    key: Any
    value: Any
    words: str
    call: Hashable  # Whose backward it is.


def note(ctx: Context, owner: Any, key: Any, value: Any, words: str = "") -> Any:
    """Records a read if a backward is being traced, and returns the value."""
    if not ctx.open_backwards or not _is_users(ctx):
        return value
    name = key if type(key) is str else getattr(key, "__name__", "an item")
    name = "saved_tensor()" if ctx.frames[-1].routine.is_library and name == "container" else name
    words, call = words or f"`{name}`", ctx.open_backwards[0][1]
    ctx.late_reads.setdefault((id(owner), key), Read(owner, key, value, words, call))
    if issubclass(type(value), list | set | collections.deque | np.ndarray):
        note(ctx, value, MEMBERS, None, words)
    for item in value if type(value) in (tuple, list) else [value]:
        if type(item) is SymbolicTensor:
            note(ctx, item.storage, MEMBERS, None, words)
    return value


def _is_users(ctx: Context) -> bool:
    """Whether the user's code reads. Paddle's state, such as `auto_cast`, differs by design."""
    for frame in reversed(ctx.frames[ctx.open_backwards[0][0] :]):
        routine = frame.routine
        if not (routine.is_polyfill or routine.code.co_name in _ACCESSORS):
            return not routine.is_library
    return False


def before_write(ctx: Context, owner: Any, key: Any, value: Any = MEMBERS) -> None:
    read = ctx.late_reads.get((id(owner), key)) if ctx.late_reads else None
    if read and not ctx.open_backwards and not kinds.same_atom(read.value, value):
        reason = f"a backward or a hook reads {read.words}, which the call then changes"
        ctx.speculation_log.real_calls[read.call] = Break(
            "autograd-state", reason, ctx.user_location()
        )
        raise Restart


class BackwardGuards:
    """One call's guards that those reads are unchanged when its backward pass runs."""

    def __init__(self) -> None:
        self.seen: list[tuple[Any, Any, str, Any]] = []  # The call itself may go backward.

    def run(self, run: Callable[..., Any], *inputs: Any) -> Any:
        token = tape.precondition.set(self._check)
        try:
            return run(*inputs)
        finally:
            tape.precondition.reset(token)

    def start(self, *places: tuple[Any, Any, str]) -> None:
        """Takes the owner, key and words of each read, once the call's own writes are done."""
        self.seen = [(owner, key, words, _look(owner, key)) for owner, key, words in places]

    def _check(self) -> None:
        for owner, key, words, before in self.seen:
            if (now := _look(owner, key)) is not before and not kinds.same_atom(now, before):
                raise RuntimeError(_STALE.format(words))


def _look(owner: Any, key: Any) -> Any:
    if key is MEMBERS:
        return owner.tobytes() if isinstance(owner, np.ndarray) else tuple(layout.items_of(owner))
    if issubclass(type(owner), dict):
        return dict.get(owner, key, ABSENT)
    if type(key) is str:
        return kinds.class_dict(owner).get(key, ABSENT)
    return layout.get_field(owner, key)
