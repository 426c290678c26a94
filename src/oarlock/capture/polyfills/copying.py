"""How `copy` takes apart the objects of C classes."""

import copyreg
from typing import Any

from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.polyfills.opcodes import class_attribute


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
