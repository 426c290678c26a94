"""A generator whose frame belongs to the interpreter."""

from types import CodeType
from typing import Any, Self

from oarlock.capture.polyfills.opcodes import make_exception


def is_unstarted(position: Any) -> bool:
    return position.routine.instructions[position.pc - 1].op == "make_generator"


def resume_failed(generator: Any) -> None:
    """Refuses to resume an `itertools` iterator after an exception, which ended its generator."""
    raise RuntimeError(
        "compiled code cannot go on with an iterator of `itertools` after both a break and an "
        "exception; make the iterator outside the compiled function"
    )


class Generator:
    __slots__ = ("__weakref__", "_has_failed", "_position", "_values", "gi_code", "gi_running")

    def __init__(self, code: CodeType) -> None:
        self.gi_code = code
        self.gi_running = False
        self._position: Any = None  # None once it has ended.
        self._has_failed = False  # It is a polyfill's, and an exception has ended it.
        self._values: tuple[Any, ...] = ()

    def _resume(self, value: Any, is_error: bool) -> Any:
        """Runs the frame to its next `yield`. The machine at hand supplies this."""
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("cannot pickle 'generator' object")

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        if self.gi_running:
            raise ValueError("generator already executing")
        if self._position is None:
            if self._has_failed:
                resume_failed(self)
            raise StopIteration
        if value is not None and is_unstarted(self._position):
            raise TypeError("can't send non-None value to a just-started generator")
        return self._resume(value, False)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        if value is not None and not isinstance(error, type):
            raise TypeError("instance exception may not have a separate value")
        if value is not None and isinstance(value, error):
            error = value
        elif value is not None:
            error = error(*value) if isinstance(value, tuple) else error(value)
        if not issubclass(error if isinstance(error, type) else type(error), BaseException):
            raise TypeError("exceptions must be classes or instances deriving from BaseException")
        try:
            error = make_exception(error)
        except Exception as failure:  # CPython throws that one instead.
            error = failure
        if traceback is not None:
            error.__traceback__ = traceback
        if self.gi_running:
            raise ValueError("generator already executing")
        if self._position is None:
            raise error
        return self._resume(error, True)

    def close(self) -> None:
        try:
            self.throw(GeneratorExit())
        except (GeneratorExit, StopIteration):
            return
        raise RuntimeError("generator ignored GeneratorExit")
