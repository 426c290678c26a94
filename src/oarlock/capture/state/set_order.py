"""The calls that made or changed a set of constants, which a compiled call repeats.

The order of a set depends on all that was done to it, so its members alone cannot rebuild it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state import kinds
from oarlock.capture.state.context import Context


@dataclass(frozen=True, eq=False)
class SetHistory:
    """The last call on a set. Without one, the set is as it was when the trace met it."""

    earlier: SetHistory | None = None
    method: Any = None
    args: tuple[Any, ...] = ()  # A set among them is given by its history.

    def replay(self, items: Any) -> Any:
        steps, step = [], self
        while step.earlier:
            steps.append(step)
            step = step.earlier
        for step in reversed(steps):
            args = [x.replay(set()) if type(x) is SetHistory else x for x in step.args]
            result = step.method(items, *args)
            items = result if type(result) is set else items
        return items


def history_of(ctx: Context, items: Any) -> SetHistory | None:
    if id(items) in ctx.heap.set_histories:
        return ctx.heap.set_histories[id(items)][1]
    return SetHistory() if id(items) in ctx.heap.outside or not set.__len__(items) else None


def extended(ctx: Context, items: Any, method: Any, args: list[Any]) -> SetHistory | None:
    """The history of a set after a call that is about to be made, if it can be repeated."""
    if ctx.heap.is_forked or ctx.heap.traced_ids:  # The `id` of a traced object must not escape.
        return None
    earlier, given = history_of(ctx, items), []
    for argument in args:
        if kinds.is_a(argument, set):
            is_older = id(argument) in ctx.heap.outside
            argument = None if is_older else history_of(ctx, argument)
            earlier = argument and earlier
        elif not kinds.is_constant(tuple(argument) if type(argument) in (list, dict) else argument):
            return None
        given.append(argument)
    return SetHistory(earlier, method, tuple(given)) if earlier else None


def note(ctx: Context, items: Any, history: SetHistory | None) -> Any:
    ctx.heap.set_histories[id(items)] = items, history
    return items


def refuse_unknown_order(items: Any, stand_in: Any) -> None:
    """Refuses to read the order of an older set from the copy that takes its changes.

    Only for numbers: the order of any other set differs from one process to the next.
    """
    if stand_in is not items and len(stand_in) > 1 and {*map(type, stand_in)} <= {int, float}:
        raise Unsupported("outside-state", "the order of an older set is read as it is changed")
