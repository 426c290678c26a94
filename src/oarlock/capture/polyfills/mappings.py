"""The methods of dicts that are made of simpler steps.

As in C, they use the storage of a dict and not the methods that a subclass overrides.
"""

import collections
from typing import Any

from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.polyfills.opcodes import class_attribute
from oarlock.capture.polyfills.sequences import is_match


def stored_keys(table: Any) -> tuple[Any, ...]:
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    return tuple(base.__iter__(table))


def store(table: Any, key: Any, value: Any) -> None:
    if isinstance(table, collections.OrderedDict):
        table[key] = value  # Its C methods do defer to a subclass.
    else:
        dict.__setitem__(table, key, value)


def discard(table: Any, key: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    base.__delitem__(table, key)


def update(table: Any, source: Any = (), /, **named: Any) -> None:
    if isinstance(source, dict) and class_attribute(type(source), "__iter__") is dict.__iter__:
        for key in stored_keys(source):
            store(table, key, dict.__getitem__(source, key))
    elif hasattr(source, "keys"):
        for key in list(source.keys()):
            store(table, key, source[key])
    else:
        for key, value in source:
            store(table, key, value)
    for key in named:
        store(table, key, named[key])


def update_in_place(table: Any, source: Any, /) -> Any:
    update(table, source)
    return table


def union(base: Any, table: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    return update_in_place(copy(base, table), other)


def reflected_union(base: Any, table: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    return update_in_place(update_in_place(_empty_like(base, table), other), table)


def _empty_like(base: Any, table: Any) -> Any:
    """An empty dict for a method of the class `base` to fill. `dict`'s give a plain one."""
    if base is collections.defaultdict:
        return type(table)(table.default_factory)
    return {} if base is dict else type(table)()


def copy(base: Any, table: Any, /) -> Any:
    return update_in_place(_empty_like(base, table), table)


def from_keys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    table = cls()
    for key in keys:
        table[key] = value
    return table


def set_default(table: Any, key: Any, default: Any = None) -> Any:
    if not dict.__contains__(table, key):
        store(table, key, default)
        return default
    return dict.__getitem__(table, key)


def pop(table: Any, key: Any, default: Any = ABSENT) -> Any:
    value = dict.get(table, key, ABSENT)
    if value is not ABSENT:
        discard(table, key)
        return value
    if default is ABSENT:
        raise KeyError(key)
    return default


def pop_item(table: Any, last: bool = True) -> tuple[Any, Any]:
    keys = stored_keys(table)
    if not keys:
        raise KeyError("popitem(): dictionary is empty")
    key = keys[-1 if last else 0]
    return key, pop(table, key)


def clear(table: Any, /) -> None:
    for key in stored_keys(table):
        discard(table, key)


def move_to_end(table: Any, key: Any, last: bool = True) -> None:
    if not dict.__contains__(table, key):
        raise KeyError(key)
    for moved in (key,) if last else [other for other in stored_keys(table) if other != key]:
        collections.OrderedDict.__setitem__(table, moved, pop(table, moved))


def tables_equal(a: Any, b: Any, /) -> Any:
    if not isinstance(b, dict):
        return NotImplemented
    if dict.__len__(a) != dict.__len__(b):
        return False
    for key in stored_keys(a):
        other = dict.get(b, key, ABSENT)
        if other is ABSENT or not is_match(dict.__getitem__(a, key), other):
            return False
    are_ordered = isinstance(a, collections.OrderedDict) and isinstance(b, collections.OrderedDict)
    return not are_ordered or stored_keys(a) == stored_keys(b)


def tables_differ(a: Any, b: Any, /) -> Any:
    equal = tables_equal(a, b)
    return equal if equal is NotImplemented else not equal


def start_default_dict(table: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    table.default_factory = factory
    update(table, *args, **named)


def make_default(table: Any, key: Any, /) -> Any:
    if table.default_factory is None:
        raise KeyError(key)
    value = table[key] = table.default_factory()
    return value
