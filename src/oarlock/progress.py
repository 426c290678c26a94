"""Shows on a terminal how far a long compilation has come."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from oarlock import locks

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2
_STAGES = ("capture", "differentiate", "lower", "simplify", "fuse", "generate", "llvm", "link")


class _ProgressLine(threading.Thread):
    """The progress line. A thread draws it, since one call of LLVM may take seconds."""

    def __init__(self, subject: str, terminal: TextIO) -> None:
        super().__init__(name="oarlock progress", daemon=True)
        self.subject = "".join(x if x.isprintable() else "?" for x in subject)
        self.terminal, self.stage = terminal, _STAGES[0]
        self.start_time, self.is_done = time.perf_counter(), threading.Event()

    def run(self) -> None:
        if self.is_done.wait(QUIET_SECONDS):
            return
        with contextlib.suppress(OSError, ValueError):  # The terminal has gone.
            width = 0
            while not self.is_done.is_set():
                text = self._text()
                width = max(width, len(text))
                self._draw(text.ljust(width))
                self.is_done.wait(_REDRAW_SECONDS)
            self._draw(" " * width + "\r")

    def _text(self) -> str:
        bar = ("#" * _STAGES.index(self.stage)).ljust(len(_STAGES), ".")
        seconds = time.perf_counter() - self.start_time
        text = f"oarlock: [{bar}] {seconds:.0f} s, compiling {self.subject}: {self.stage}"
        # A line that wraps cannot be drawn over.
        return text[: (os.get_terminal_size(self.terminal.fileno()).columns or 80) - 1]

    def _draw(self, text: str) -> None:
        with locks.delaying_fork:  # The stream has a lock.
            self.terminal.write("\r" + text)
            self.terminal.flush()


_line: ContextVar[_ProgressLine | None] = ContextVar("progress", default=None)
_spent = ContextVar("seconds spent compiling", default=0.0)


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


@contextlib.contextmanager
def compiling(subject: str) -> Iterator[None]:
    """Shows the progress line once the block has lasted `QUIET_SECONDS`, and until its end."""
    if _line.get():
        yield
        return
    line = _ProgressLine(subject, sys.stderr)
    if _has_terminal():
        with contextlib.suppress(RuntimeError):  # No thread can start, as at exit.
            line.start()
    token = _line.set(line)
    try:
        yield
    finally:
        _line.reset(token)
        line.is_done.set()
        if line.is_alive():
            line.join()
        _spent.set(_spent.get() + time.perf_counter() - line.start_time)


def seconds_spent() -> float:
    """The time of all the compilations that this thread has finished."""
    return _spent.get()


def reach(stage: str) -> None:
    if (line := _line.get()) and stage in _STAGES:
        line.stage = stage


def has_thread() -> bool:
    """Whether a thread is waiting to draw the line of this compilation."""
    return (line := _line.get()) is not None and line.is_alive()
