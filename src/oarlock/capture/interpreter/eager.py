"""Runs frames on real values. CPython cannot take over a frame that is half run, so this does."""

from typing import Any

from oarlock.capture.interpreter.frames import Frame, Position
from oarlock.capture.interpreter.machine import Machine
from oarlock.capture.interpreter.tracebacks import (
    call_while_handling,
    caller_at,
    drop_own_frames,
    reraise,
)
from oarlock.capture.polyfills import opcodes
from oarlock.capture.polyfills.generators import Generator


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
            args = frame.super_arguments(opcodes.read_cell) or ()
        elif not args and (function is locals or function is vars):
            function, args = frame.variables, (opcodes.read_cell,)
        elif not args and function is dir:
            function, args = sorted, (frame.variables(opcodes.read_cell),)
        elif len(args) == 1 and (function is eval or function is exec):
            args = (*args, frame.scope.globals, frame.variables(opcodes.read_cell))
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


class LiveGenerator(Generator):
    """A generator that was made while tracing, and is still alive at a break."""

    __slots__ = ()

    def _resume(self, value: Any, is_error: bool) -> Any:
        machine = EagerMachine([])
        machine.resume(self, value, is_error)
        return machine.run()

    def __del__(self) -> None:
        if needs_closing(self._position):
            self.close()


def needs_closing(position: Position | None) -> bool:
    """Whether dropping a generator runs code, since it is suspended in a `try` or a `with`."""
    return (
        position is not None and position.routine.instructions[position.pc - 1].handler is not None
    )
