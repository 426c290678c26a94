"""The parts of `functools`, `operator`, `collections`, `types` and `copy` that are in C."""

import copyreg
from typing import Any

from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.polyfills.opcodes import class_attribute


def reduce(function: Any, iterable: Any, total: Any = ABSENT, /) -> Any:
    for item in iterable:
        total = item if total is ABSENT else function(total, item)
    if total is ABSENT:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


def get_cached(cached: Any, instance: Any, owner: Any = None) -> Any:
    """`cached_property`, without the lock that it takes on Python 3.11."""
    if instance is None:
        return cached
    if cached.attrname not in vars(instance):
        vars(instance)[cached.attrname] = cached.func(instance)
    return vars(instance)[cached.attrname]


def get_items(keys: tuple[Any, ...], owner: Any) -> Any:
    return owner[keys[0]] if len(keys) == 1 else tuple([owner[key] for key in keys])


def get_attributes(paths: tuple[str, ...], owner: Any) -> Any:
    values = [reduce(getattr, path.split("."), owner) for path in paths]
    return values[0] if len(values) == 1 else tuple(values)


def method_caller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return lambda owner: getattr(owner, name)(*args, **kwargs)


def start_namespace(namespace: Any, /, **named: Any) -> None:
    vars(namespace).update(named)


def count_elements(counts: Any, iterable: Any, /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


def reduce_object(instance: Any) -> tuple[Any, ...]:
    cls = type(instance)
    args = () if class_attribute(cls, "__getnewargs__") is ABSENT else instance.__getnewargs__()
    return (
        copyreg.__newobj__,  # type: ignore[attr-defined]
        (cls, *args),
        instance.__getstate__(),
        iter(instance) if isinstance(instance, list) else None,
        iter(instance.items()) if isinstance(instance, dict) else None,
    )


def reduce_set(items: Any, /) -> tuple[Any, ...]:
    return type(items), (list(items),), items.__getstate__()


def reduce_ordered_dict(table: Any, /) -> tuple[Any, ...]:
    return type(table), (), table.__getstate__(), None, iter(table.items())


def reduce_default_dict(table: Any, /) -> tuple[Any, ...]:
    args = () if table.default_factory is None else (table.default_factory,)
    return type(table), args, None, None, iter(table.items())


def reduce_deque(items: Any, /) -> tuple[Any, ...]:
    args = () if items.maxlen is None else ((), items.maxlen)
    return type(items), args, items.__getstate__(), iter(items)
