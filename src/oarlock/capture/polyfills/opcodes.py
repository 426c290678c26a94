"""The meaning of the opcodes that are more than a shuffle of the stack."""

import sys
from types import CellType
from typing import Any

from oarlock.capture.polyfills.markers import ABSENT

_SEQUENCE_FLAG, _MAPPING_FLAG, _MATCH_SELF_FLAG = 1 << 5, 1 << 6, 1 << 22


def enter(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The bottom frame of every compiled call."""
    return spread_call(function, args, kwargs)


def spread_call(function: Any, args: Any, kwargs: Any = ABSENT) -> Any:
    args = tuple(args)
    return _call_with(function, args, {} if kwargs is ABSENT else kwargs)


def _call_with(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def load_global(namespace: dict[str, Any], builtins: dict[str, Any], name: str) -> Any:
    if name in namespace:
        return namespace[name]
    if name in builtins:
        return builtins[name]
    raise NameError(f"name {name!r} is not defined", name=name)


def delete_global(namespace: dict[str, Any], name: str) -> None:
    if name not in namespace:
        raise NameError(f"name {name!r} is not defined", name=name)
    del namespace[name]


def read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def write_cell(cell: CellType, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def bound(value: Any, name: str, is_free: bool) -> Any:
    if value is not ABSENT:
        return value
    problem = f"variable {name!r} where it is not associated with a value"
    if is_free:
        raise NameError(f"cannot access free {problem} in enclosing scope", name=name)
    raise UnboundLocalError(f"cannot access local {problem}")


def class_attribute(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return ABSENT


def context_method(manager: Any, name: str) -> Any:
    cls = type(manager)
    method = class_attribute(cls, name)
    if method is ABSENT or class_attribute(cls, "__enter__") is ABSENT:
        problem = f"{cls.__name__!r} object does not support the context manager protocol"
        if class_attribute(cls, "__enter__") is not ABSENT:
            problem += " (missed __exit__ method)"
        raise TypeError(problem)
    return bind(method, manager, cls)


def bind(attribute: Any, instance: Any, cls: type) -> Any:
    get = class_attribute(type(attribute), "__get__")
    return attribute if get is ABSENT else get(attribute, instance, cls)


def unpack(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    """Unpacks for an assignment. `after` counts the targets after a starred one, if any."""
    cls = type(iterable)
    if class_attribute(cls, "__iter__") is ABSENT and class_attribute(cls, "__getitem__") is ABSENT:
        raise TypeError(f"cannot unpack non-iterable {cls.__name__} object")
    iterator, items = iter(iterable), []
    wanted = f"{before}" if after is None else f"at least {before + after}"
    for count in range(before):
        item = next(iterator, ABSENT)
        if item is ABSENT:
            raise ValueError(f"not enough values to unpack (expected {wanted}, got {count})")
        items.append(item)
    if after is None:
        if next(iterator, ABSENT) is not ABSENT:
            raise ValueError(f"too many values to unpack (expected {before})")
        return tuple(items)
    rest = list(iterator)
    if len(rest) < after:
        count = before + len(rest)
        raise ValueError(f"not enough values to unpack (expected {wanted}, got {count})")
    return (*items, rest[: len(rest) - after], *rest[len(rest) - after :])


def unpack_sized(items: Any, count: int) -> tuple[Any, ...]:
    """Unpacks with one test of the length, not one an item, since that may depend on a tensor."""
    if len(items) != count:
        problem = "too many" if len(items) > count else "not enough"
        raise ValueError(f"{problem} values to unpack (expected {count})")
    return tuple([items[position] for position in range(count)])


def build_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def build_set(*items: Any) -> set[Any]:
    return set(items)


def build_string(*parts: str) -> str:
    return "".join(parts)


def build_keyed_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[-1], items, strict=False))


def update_dict(target: dict[Any, Any], source: Any) -> None:
    if not hasattr(source, "keys"):
        raise TypeError(f"{type(source).__name__!r} object is not a mapping")
    target.update(source)


def merge_keywords(target: dict[Any, Any], source: Any) -> None:
    if not hasattr(source, "keys"):
        raise TypeError(f"argument after ** must be a mapping, not {type(source).__name__}")
    for key in source.keys():  # noqa: SIM118 - `**` asks for `keys`, not `__iter__`.
        if key in target:
            raise TypeError(f"got multiple values for keyword argument '{key}'")
        target[key] = source[key]


def import_from(module: Any, name: str) -> Any:
    value = getattr(module, name, ABSENT)
    if value is ABSENT:
        value = sys.modules.get(f"{module.__name__}.{name}", ABSENT)
    if value is ABSENT:
        where = getattr(module, "__file__", None) or "unknown location"
        problem = f"cannot import name {name!r} from {module.__name__!r} ({where})"
        raise ImportError(problem, name=module.__name__)
    return value


def make_type_alias(parts: tuple[str, Any, Any]) -> Any:
    """Runs a `type` statement, as nothing else makes a lazy alias. `name` is an identifier."""
    name, _, evaluate = parts
    namespace = {"__name__": evaluate.__module__, f"{name}_value": evaluate}
    exec(f"type {name} = {name}_value()", namespace)
    return namespace[name]


class Thrown:
    """Sent to a `yield from`, for it to throw into the iterator that it delegates to."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


def delegate(iterator: Any, value: Any) -> tuple[bool, Any]:
    """One step of `yield from`: whether the iterator has ended, and what it gave."""
    is_thrown = type(value) is Thrown
    if is_thrown:
        value = value.error
        if isinstance(value, GeneratorExit) and hasattr(iterator, "close"):
            iterator.close()
        if isinstance(value, GeneratorExit) or not hasattr(iterator, "throw"):
            raise value
    try:
        if is_thrown:
            return False, iterator.throw(value)
        return False, (next(iterator) if value is None else iterator.send(value))
    except StopIteration as stop:
        return True, stop.value


def is_sequence(subject: Any) -> bool:
    return bool(type(subject).__flags__ & _SEQUENCE_FLAG)


def is_mapping(subject: Any) -> bool:
    return bool(type(subject).__flags__ & _MAPPING_FLAG)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for position, key in enumerate(keys):
        if key in keys[:position]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        value = subject.get(key, ABSENT)
        if value is ABSENT:
            return None
        values.append(value)
    return tuple(values)


def match_class(
    subject: Any, cls: Any, keywords: tuple[str, ...], count: int
) -> tuple[Any, ...] | None:
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a class")
    if not isinstance(subject, cls):
        return None
    names: Any = getattr(cls, "__match_args__", ABSENT) if count else ()
    is_whole = names is ABSENT and bool(cls.__flags__ & _MATCH_SELF_FLAG)
    names = () if names is ABSENT else names
    if type(names) is not tuple:
        raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple")
    allowed = 1 if is_whole else len(names)
    if count > allowed:
        raise TypeError(
            f"{cls.__name__}() accepts {allowed} positional sub-patterns ({count} given)"
        )
    values, names = [subject] if is_whole else [], names[:count] + keywords
    for position, name in enumerate(names):
        if type(name) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type(name).__name__})")
        if name in names[:position]:
            raise TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}")
        value = getattr(subject, name, ABSENT)
        if value is ABSENT:
            return None
        values.append(value)
    return tuple(values)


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
