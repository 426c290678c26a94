"""Binds the arguments of a call to the slots of a new frame."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from oarlock.capture.interpreter.frames import Routine
from oarlock.capture.polyfills.markers import ABSENT, NULL


def default_of(function: FunctionType, key: int | str) -> Any:
    """The default for a keyword, or for a position counted from the end; NULL if there is none."""
    if isinstance(key, str):
        return (function.__kwdefaults__ or {}).get(key, NULL)
    values = function.__defaults__ or ()
    return values[key] if -key <= len(values) else NULL


def bind_arguments(
    routine: Routine,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    default: Callable[[int | str], Any],
) -> list[Any] | None:
    """The slots, or None if the call is an error. `default` answers as `default_of` does."""
    code, names = routine.code, routine.names
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    slots = list(args[:positional])
    first_open = len(slots)
    slots += [NULL] * (named - first_open)
    extra: dict[str, Any] = {}
    for name, value in kwargs.items():
        if name not in names[code.co_posonlyargcount : named]:
            extra[name] = value
        elif slots[slot := names.index(name)] is NULL:
            slots[slot] = value
        else:
            return None
    if code.co_flags & inspect.CO_VARARGS:
        slots.append(args[positional:])
    elif len(args) > positional:
        return None
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slots.append(extra)
    elif extra:
        return None
    for slot in range(first_open, named):
        if slots[slot] is NULL:
            slots[slot] = default(slot - positional if slot < positional else names[slot])
            if slots[slot] is NULL:
                return None
    return slots + [ABSENT] * (len(names) - len(slots))
