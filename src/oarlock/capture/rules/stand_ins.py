"""The builtin types that objects of the polyfills pass for."""

import collections
import itertools
import types
from typing import Any

import numpy as np

from oarlock.capture.interpreter.eager import LiveGenerator
from oarlock.capture.polyfills import iterators, protocols
from oarlock.capture.polyfills import itertools as itertools_polyfills
from oarlock.capture.polyfills.builtins import Range
from oarlock.capture.polyfills.generators import Generator
from oarlock.capture.polyfills.views import TableProxy, TableView, real_view
from oarlock.capture.state import layout
from oarlock.capture.state.kinds import type_of

STOOD_FOR: dict[type, type] = {
    Generator: types.GeneratorType,
    LiveGenerator: types.GeneratorType,
    TableProxy: types.MappingProxyType,
    Range: range,
    protocols.Super: super,
    iterators.Zip: zip,
    iterators.Map: map,
    iterators.Enumerate: enumerate,
    iterators.Filter: filter,
    iterators.Reversed: reversed,
    itertools_polyfills.Count: itertools.count,
    itertools_polyfills.Repeat: itertools.repeat,
}
ITERTOOLS: dict[str, type] = {
    **{name: cls for name, cls in vars(itertools).items() if isinstance(cls, type)},
    "chain_from": itertools.chain,
    "_sliced": itertools.islice,
    "tee": type(itertools.tee(())[0]),
}
"""The `itertools` classes, by the name of the polyfill that has the generator's code."""


def _container_iterator(value: Any) -> Any:
    """CPython's iterator over a container of the same class, if that is what the value is."""
    match value:
        case iterators.RangeIterator():
            return iter(range(0))
        case iterators.SubscriptIterator():
            return iter(np.zeros(0))
        case iterators.CallIterator():
            return iter(int, 0)
        case iterators.DequeIterator():
            return (iter if value.step > 0 else reversed)(collections.deque())
        case iterators.TableIterator(kind="set"):
            return iter(set())
        case iterators.TableIterator():
            table: Any = (layout.container_base(type(value.table)) or dict)()
            return (iter if value.step > 0 else reversed)(real_view(table, value.kind))
        case iterators.Reversed():
            return reversed([]) if value.item_at is list.__getitem__ else None
        case iterators.SequenceIterator():
            items = value.sequence
            base = next((x for x in (list, tuple) if issubclass(type(items), x)), None)
            return iter(base() if base else items if type(items) in (str, bytes) else np.zeros(0))
    return None


def public_type(value: Any) -> type:
    """The type that the program should see, also of an object that stands in for a builtin one."""
    cls = type_of(value)
    if cls is TableView:
        return type(real_view(layout.container_base(type(value.table))(), value.kind))
    if issubclass(cls, iterators.Iterator) and (example := _container_iterator(value)) is not None:
        return type(example)
    if issubclass(cls, Generator) and value.gi_code.co_filename == itertools_polyfills.__file__:
        return ITERTOOLS.get(value.gi_code.co_qualname.partition(".")[0], types.GeneratorType)
    return STOOD_FOR.get(cls, cls)
