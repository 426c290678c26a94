"""Runs frames on real values. CPython cannot take over a frame that is half run, so this does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType, TracebackType
from typing import Any, NoReturn

from oarlock.capture.interpreter.frames import Frame, Position, Routine, Scope
from oarlock.capture.interpreter.machine import Machine
from oarlock.capture.polyfills import opcodes
from oarlock.capture.polyfills.generators import Generator
from oarlock.capture.polyfills.markers import ABSENT

Caller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


_IDLE = (lambda: (yield)).__code__


@functools.lru_cache(maxsize=4096)
def _moved(code: CodeType, routine: Routine, line: int) -> CodeType:
    """The code under the routine's name, with every instruction on the given line."""
    own = routine.code
    # CPython's `locations.md`: 0xE8 starts an entry without columns; then comes a signed varint.
    step = line - own.co_firstlineno
    rest, first = abs(step) << 1 | (step < 0), bytearray(b"\xe8")
    while rest >= 64:
        first.append(64 | rest & 63)
        rest >>= 6
    names = code.co_varnames or own.co_varnames  # For the suggestions of a NameError.
    return code.replace(
        co_filename=own.co_filename,
        co_name=own.co_name,
        co_qualname=own.co_qualname,
        co_firstlineno=own.co_firstlineno,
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


def local_variables(frame: Frame, read_cell: Callable[[Any], Any]) -> dict[str, Any]:
    code = frame.routine.code
    cells = code.co_cellvars + code.co_freevars
    pairs = zip(frame.routine.names, frame.locals, strict=True)
    values = {
        name: read_cell(value) if name in cells and value is not ABSENT else value
        for name, value in pairs
    }
    return {name: value for name, value in values.items() if value is not ABSENT}


def super_arguments(frame: Frame, read_cell: Callable[[Any], Any]) -> tuple[Any, Any] | None:
    """What `super()` finds in its caller's frame."""
    code, names = frame.routine.code, frame.routine.names
    if not code.co_argcount or "__class__" not in code.co_freevars:
        return None
    first = read_cell(frame.locals[0]) if names[0] in code.co_cellvars else frame.locals[0]
    cls = read_cell(frame.locals[names.index("__class__")])
    return None if first is ABSENT or cls is ABSENT else (cls, first)


class EagerMachine(Machine):
    get_field = staticmethod(getattr)  # type: ignore[assignment]
    set_field = staticmethod(setattr)  # type: ignore[assignment]

    def run(self, depth: int = 0) -> Any:
        """Runs until only `depth` frames are left. With none left, gives the outcome."""
        while len(self.frames) > depth:
            self.step()
        if self.error is not None:
            error, self.error = self.error, None
            try:
                reraise(error)
            finally:
                del error
        return self.result

    def invoke(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        frame = self.frames[-1]
        if function is opcodes.spread_call and type(args[1]) is tuple:
            function, args, kwargs = args[0], args[1], args[2] if len(args) > 2 else {}
        if not args and function is super:
            args = super_arguments(frame, opcodes.read_cell) or ()
        elif not args and (function is locals or function is vars):
            function, args = local_variables, (frame, opcodes.read_cell)
        elif not args and function is dir:
            function, args = sorted, (local_variables(frame, opcodes.read_cell),)
        elif len(args) == 1 and (function is eval or function is exec):
            args = (*args, frame.scope.globals, local_variables(frame, opcodes.read_cell))
        caller, handled = caller_at(frame.routine, frame.scope, frame.pc), self.current_exception()
        try:
            if handled is None:
                frame.stack.append(caller(function, args, kwargs))
            else:
                frame.stack.append(call_while_handling(handled, caller, function, args, kwargs))
            return
        except BaseException as caught:
            error = drop_own_frames(caught)
        self.unwind(error)
        del error

    def new_generator(self, frame: Frame) -> Any:
        return LiveGenerator(frame.routine.code)

    def passing(self, frame: Frame, error: BaseException) -> None:
        if not frame.routine.is_polyfill:
            error.__traceback__ = traceback_at(frame, error.__traceback__)


class LiveGenerator(Generator):
    """A generator that was made while tracing, and is still alive at a break."""

    __slots__ = ()

    def _resume(self, value: Any, is_error: bool) -> Any:
        machine = EagerMachine([])
        machine.resume(self, value, is_error)
        return machine.run()

    def __del__(self) -> None:
        if needs_closing(self):
            self.close()


def needs_closing(generator: Generator) -> bool:
    """Whether dropping the generator runs code, since it is suspended in a `try` or a `with`."""
    position: Position | None = generator._position
    return (
        position is not None and position.routine.instructions[position.pc - 1].handler is not None
    )
