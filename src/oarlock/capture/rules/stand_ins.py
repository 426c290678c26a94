"""The builtin types that objects of the polyfills pass for."""

import itertools
import types
from typing import Any

from oarlock.capture.interpreter.eager import LiveGenerator
from oarlock.capture.polyfills import iterators, protocols
from oarlock.capture.polyfills import itertools as own_itertools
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
    own_itertools.Count: itertools.count,
    own_itertools.Repeat: itertools.repeat,
}
_ITERTOOLS: dict[str, type] = {
    **{name: cls for name, cls in vars(itertools).items() if isinstance(cls, type)},
    "chain_from": itertools.chain,
    "_sliced": itertools.islice,
    "tee": type(itertools.tee(())[0]),
}
"""By the function of the polyfills that has the code of a generator."""


def public_type(value: Any) -> type:
    """The type that the program should see, also of an object that stands in for a builtin one."""
    cls = type_of(value)
    if cls is TableView:
        return type(real_view(layout.container_base(type(value.table))(), value.kind))
    if issubclass(cls, Generator) and value.gi_code.co_filename == own_itertools.__file__:
        return _ITERTOOLS.get(value.gi_code.co_qualname.partition(".")[0], types.GeneratorType)
    return STOOD_FOR.get(cls, cls)
