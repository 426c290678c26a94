"""The meaning of the opcodes of `match`."""

from typing import Any

from oarlock.capture.polyfills.markers import ABSENT

_SEQUENCE_FLAG, _MAPPING_FLAG, _MATCH_SELF_FLAG = 1 << 5, 1 << 6, 1 << 22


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
