"""Makes real calls and exceptions look as if they came from the interpreted frame."""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType, TracebackType
from typing import Any, NoReturn

from oarlock.capture.interpreter.frames import Frame, Routine, Scope

Caller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
_IDLE = (lambda: (yield)).__code__


@functools.lru_cache(maxsize=4096)
def _moved(code: CodeType, routine: Routine, line: int) -> CodeType:
    """The code under the routine's name, with every instruction on the given line."""
    original = routine.code
    # CPython's `locations.md`: 0xE8 starts an entry without columns; then comes a signed varint.
    step = line - original.co_firstlineno
    rest, first = abs(step) << 1 | (step < 0), bytearray(b"\xe8")
    while rest >= 64:
        first.append(64 | rest & 63)
        rest >>= 6
    names = code.co_varnames or original.co_varnames  # For the suggestions of a NameError.
    return code.replace(
        co_filename=original.co_filename,
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_firstlineno=original.co_firstlineno,
        co_linetable=bytes([*first, rest]) + b"\xe8\x00" * (len(code.co_code) // 2 - 1),
        co_varnames=names,
        co_nlocals=len(names),
    )


def caller_at(routine: Routine, scope: Scope, pc: int) -> Caller:
    """Makes a call as if from the instruction before `pc`, for tracebacks, warnings and logs."""
    return FunctionType(_moved(_CALL, routine, routine.instructions[pc - 1].line), scope.globals)


def traceback_at(frame: Frame, rest: TracebackType | None) -> TracebackType:
    """One more entry of a traceback. A generator's frame serves, as it refers to no other."""
    line = frame.location.line
    stand_in = FunctionType(_moved(_IDLE, frame.routine, line), frame.scope.globals)()
    return TracebackType(rest, stand_in.gi_frame, 0, line)


def call_while_handling(
    handled: BaseException, caller: Caller, function: Any, args: Any, kwargs: Any
) -> Any:
    """Makes a call inside a handler of `handled`, which the callee may inspect or chain to."""
    traceback, context = handled.__traceback__, handled.__context__
    try:
        raise handled
    except BaseException:
        handled.__traceback__, handled.__context__ = traceback, context
        return caller(function, args, kwargs)


def drop_own_frames(error: BaseException) -> BaseException:
    """Cuts the interpreter out of the start of a traceback, with the frame that made the call."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_code != _CALL.co_code:
        entry = entry.tb_next
    return error.with_traceback(entry.tb_next if entry else error.__traceback__)


def reraise(error: BaseException) -> NoReturn:
    """Raises without chaining to whatever the caller is handling."""
    context = error.__context__
    try:
        raise error
    finally:
        if context is not None:
            error.__context__ = context
        del error, context
