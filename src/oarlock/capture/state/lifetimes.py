"""Frees an object where CPython would, if a program can tell.

A break saves only the variables that are read again, and a segment holds what it started with
until it ends. So a variable that holds an object with a finalizer is saved too, and the call after
the one that drops such an object is a break.
"""

import inspect
import types
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from oarlock.capture.breaks import Unsupported
from oarlock.capture.interpreter.eager import LiveGenerator, needs_closing
from oarlock.capture.interpreter.frames import Frame, is_library
from oarlock.capture.state import kinds
from oarlock.capture.state.context import Context, TailCall
from oarlock.capture.state.values import Symbolic, SymbolicTensor, Unread


def _real(value: Any) -> Any:
    return value.value if type(value) is Unread else value


def _finalizer(value: Any) -> Any:
    members = map(kinds.class_dict, kinds.mro(type(value)))
    return next((table["__del__"] for table in members if "__del__" in table), None)


def _has_callback(value: Any) -> bool:
    if kinds.is_pinned(value) or kinds.is_a(value, paddle.nn.Layer | types.FunctionType):
        return False
    references = weakref.getweakrefs(value)
    return any(kinds.is_a(x, weakref.ref) and x.__callback__ is not None for x in references)


def _is_finalized(value: Any) -> bool:
    """Whether freeing the object runs code."""
    return _finalizer(value) is not None or _has_callback(value)


def runs_user_code(value: Any) -> bool:
    """Whether freeing the object may run code of the user's, whose effects have an order."""
    if type(value) is types.GeneratorType:
        is_suspended = inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED
        return is_suspended and not is_library(value.gi_code)
    finalizer = _finalizer(value)
    is_users = type(finalizer) is types.FunctionType and not is_library(finalizer.__code__)
    return is_users or _has_callback(value)


def start_segment(ctx: Context, frames: list[Frame]) -> None:
    """After a break, finds the objects to watch, and keeps a result that is about to be stored."""
    watched = ctx.effects.finalizable
    for frame in frames:
        values = map(_real, frame.save())
        watched += [x for x in values if type(x) is LiveGenerator or runs_user_code(x)]
        kept = [_real(frame.locals[slot]) for slot in frame.kept]
        watched += filter(weakref.getweakrefcount, kept)
    top = frames[-1]
    op, slot, _, _ = top.routine.instructions[top.pc]
    if op == "store" and top.stack and _is_finalized(_real(top.stack[-1])):
        top.kept |= {slot}


def keep_at_break(ctx: Context, call: TailCall) -> None:
    """Marks the variables that have to outlive the break, whether or not they are read again."""
    function = call.function
    makes_reference = function is weakref.proxy or (
        kinds.is_a(function, type) and issubclass(function, weakref.ref)
    )
    if function is vars(type)["__call__"]:
        makes_reference = issubclass(call.args[0], weakref.ref)
    elif type(function) is types.FunctionType:
        makes_reference = function.__module__ in ("weakref", "_weakrefset")
    referents = {id(x) for x in call.args if makes_reference and not kinds.is_constant(x)}

    def must_live(value: Any) -> bool:
        parts = (_real(part) for part in ctx.heap.reachable([value]))
        return any(
            id(part) in referents or (not kinds.is_a(part, Symbolic) and _is_finalized(part))
            for part in parts
        )

    for frame in ctx.frames:
        if not frame.routine.is_polyfill:
            frame.kept |= {slot for slot, value in enumerate(frame.locals) if must_live(value)}


def break_if_dropped(ctx: Context, call: Sequence[Any]) -> None:
    """Breaks if a finalizable object was dropped. `call` is the next function and its arguments."""
    if ctx.frames[-1].routine.is_polyfill:
        return
    pending = {id(value): value for value in ctx.effects.finalizable}
    roots = [*call]
    for frame in ctx.frames:
        if not (ctx.heap.is_forked or frame.routine.is_polyfill):  # A merge clears dead variables.
            frame.kept |= {i for i, value in enumerate(frame.locals) if id(_real(value)) in pending}
        held = [*frame.locals, *frame.stack, frame.exception, frame.generator]
        roots += held
        for value in held:
            pending.pop(id(_real(value)), None)
        if not pending:
            return
    for value in ctx.heap.reachable([*roots, *ctx.heap.roots()]):
        real = ctx.inputs.real_tensors.get(value) if type(value) is SymbolicTensor else None
        pending.pop(id(_real(value) if real is None else real), None)
    for value in pending.values():
        is_traced = type(value) is LiveGenerator
        if not is_traced or needs_closing(ctx.machine.get_field(value, "_position")):
            raise _dropped(value)
        if not ctx.heap.is_forked:
            ctx.effects.finalizable = [x for x in ctx.effects.finalizable if x is not value]


def before_overwrite(old: Any) -> None:
    """Breaks at a write to an older object that may free one with a finalizer."""
    if runs_user_code(old):
        raise _dropped(old)


def _dropped(value: Any) -> Unsupported:
    what = "generator" if type(value) is LiveGenerator else type(value).__name__
    return Unsupported("outside-state", f"a {what} is dropped, which may run a finalizer")
