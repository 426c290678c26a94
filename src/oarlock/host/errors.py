"""Gets an error out of a callback of the backward pass, which Paddle turns into an OSError.

That matters most for what a signal handler raises, such as KeyboardInterrupt. A signal that
arrives while Paddle's engine runs is handled in the next Python code, which is often a callback.
"""

import dis
import sys
from types import FrameType, FunctionType
from typing import Any, TypeVar

_Function = TypeVar("_Function")

_RESUME_AFTER_YIELD_FROM = 2  # The argument with which `RESUME` does not run signal handlers.


def uninterrupted_entry(function: _Function) -> _Function:
    """Keeps CPython from running signal handlers on entry, where no `try` can cover them.

    They run after the function's first call, or in a later function.
    """
    assert isinstance(function, FunctionType)
    code = bytearray(function.__code__.co_code)
    entry = next(x for x in dis.get_instructions(function) if x.opname == "RESUME")
    code[entry.offset + 1] = _RESUME_AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


def restore_in_caller(error: BaseException) -> None:
    """Has Paddle's caller see this error. Call it from the callback that is about to raise it.

    What a trace function raises replaces the exception in flight, and ends the tracing. A debugger
    that is tracing already is left alone.
    """
    caller = sys._getframe(1).f_back
    if caller is None or sys.gettrace() is not None:
        return
    pending = [error]

    def replace(frame: FrameType, event: str, _: Any) -> None:
        if event == "exception":
            # The old traceback would keep the saved tensors alive.
            raise pending.pop().with_traceback(None)
        sys.settrace(None)

    caller.f_trace = replace
    sys.settrace(lambda *_: None)
