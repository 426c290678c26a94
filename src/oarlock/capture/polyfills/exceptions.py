"""The meaning of the opcodes that raise and catch."""

from typing import Any

from oarlock.capture.polyfills.markers import ABSENT


def _instantiate(error: Any, problem: str) -> BaseException:
    if isinstance(error, type) and issubclass(error, BaseException):
        cls, error = error, error()
        if not isinstance(error, BaseException):
            problem = f"calling {cls!r} should have returned an instance of BaseException"
            problem += f", not {type(error).__name__}"
    if not isinstance(error, BaseException):
        raise TypeError(problem)
    return error


def make_exception(error: Any, cause: Any = ABSENT) -> BaseException:
    made = _instantiate(error, "exceptions must derive from BaseException")
    if cause is not ABSENT:
        problem = "exception causes must derive from BaseException"
        made.__cause__ = None if cause is None else _instantiate(cause, problem)
        made.__suppress_context__ = True
    return made


def exception_matches(error: BaseException, classes: Any) -> bool:
    matches = False
    for cls in classes if isinstance(classes, tuple) else (classes,):
        if not (isinstance(cls, type) and issubclass(cls, BaseException)):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
        matches = matches or type.__subclasscheck__(cls, type(error))
    return matches


def split_group(error: Any, classes: Any) -> tuple[Any, Any]:
    """Splits an exception into what `except*` leaves and what it takes."""
    for cls in classes if isinstance(classes, tuple) else (classes,):
        if isinstance(cls, type) and issubclass(cls, BaseExceptionGroup):
            raise TypeError(
                "catching ExceptionGroups with except* is not allowed. Use except instead."
            )
    is_group = isinstance(error, BaseExceptionGroup)
    if exception_matches(error, classes):
        return None, (error if is_group else BaseExceptionGroup("", (error,)))
    if not is_group:
        return error, None
    taken, rest = error.split(classes)
    return (error if taken is None else rest), taken


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def regroup(original: Any, left: list[Any]) -> Any:
    """The exception that leaves a `try` with `except*`, from those that its clauses left."""
    if not isinstance(original, BaseExceptionGroup):
        return left[0] if left else None
    old, raised, kept = _leaves(original), [], []
    for error in [error for error in left if error is not None]:
        is_part = isinstance(error, BaseExceptionGroup) and error.message == original.message
        if is_part and all(any(leaf is other for other in old) for leaf in _leaves(error)):
            kept += _leaves(error)
        else:
            raised.append(error)
    if kept:
        raised.append(original.subgroup(lambda error: any(error is leaf for leaf in kept)))
    if len(raised) > 1:
        return BaseExceptionGroup("", raised)
    return raised[0] if raised else None


def exit_with_error(leave: Any, error: BaseException) -> Any:
    return leave(type(error), error, error.__traceback__)
