"""The parts of `functools`, `operator`, `collections` and `types` that are written in C."""

from typing import Any

from oarlock.capture.polyfills.markers import ABSENT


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
