"""Gets an error out of a `PyLayer`'s backward, where Paddle turns each one into an OSError."""

import sys
from types import FrameType
from typing import Any

from paddle.autograd.py_layer import PyLayerBackward


def restore_in_caller(error: BaseException) -> None:
    """Call it from the `backward` that is about to raise the error.

    What a trace function raises replaces the exception in flight, and ends the tracing. A debugger
    that is tracing already is left alone.
    """
    caller: FrameType | None = sys._getframe(2)
    while caller is not None and caller.f_code is PyLayerBackward.backward.__code__:
        caller = caller.f_back
    if caller is None or sys.gettrace() is not None:
        return
    cls, args = type(error), error.args  # Its traceback would keep the saved tensors alive.

    def replace(frame: FrameType, event: str, _: Any) -> None:
        if event == "exception":
            raise cls(*args)
        sys.settrace(None)

    caller.f_trace = replace
    sys.settrace(lambda *_: None)
