"""What the compiler reports through the `oarlock` logger."""

import logging
import os
import sys

from oarlock.capture.breaks import Break
from oarlock.capture.segments import Trace
from oarlock.graph import format_graph

logger = logging.getLogger("oarlock")
_VARIABLES = {"verbosity": "TRANSLATOR_VERBOSITY", "code": "TRANSLATOR_CODE_LEVEL"}
_levels: dict[str, int] = {}
_echoed: dict[str, bool] = {}


def _level(kind: str) -> int:
    if kind in _levels:
        return _levels[kind]
    text = os.environ.get(_VARIABLES[kind], "0")
    return int(text) if text.isdecimal() else 0


def _set(kind: str, level: int | None, also_to_stdout: bool) -> None:
    if level is not None and not isinstance(level, int):
        raise TypeError(f"level must be an int or None, not {type(level).__name__}")
    if level is None:
        _levels.pop(kind, None)
    else:
        _levels[kind] = level
    _echoed[kind] = bool(also_to_stdout)


def set_verbosity(level: int = 0, also_to_stdout: bool = False) -> None:
    """From level 1, logs each compilation and each break. From level 2, the guards too."""
    _set("verbosity", level, also_to_stdout)


def set_code_level(level: int = 100, also_to_stdout: bool = False) -> None:
    """At any level above 0, logs each graph that is captured."""
    _set("code", level, also_to_stdout)


def _log(kind: str, message: str) -> None:
    # The level was asked for by name, so the logger's own must not hide the message.
    record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, "%s", (message,), None)
    if logger.hasHandlers():
        logger.handle(record)
    else:
        logging.StreamHandler().handle(record)
    if _echoed.get(kind):
        sys.stdout.write(message + "\n")


def note_break(name: str, cause: Break) -> None:
    if _level("verbosity") >= 1:
        _log("verbosity", f"`{name}` has a break {cause}")


def note_compilation(name: str, traced: Trace, change: str | None) -> None:
    if _level("verbosity") >= 1:
        why = f" again: {change}" if change else ""
        _log("verbosity", f"Compiled a segment of `{name}`{why}")
    if traced.stop:
        note_break(name, traced.stop)
    if _level("verbosity") >= 2:
        _log("verbosity", "\n  ".join([f"Guards of `{name}`:", *traced.guards.tests]))
    if _level("code") > 0:
        _log("code", format_graph(traced.graph))
