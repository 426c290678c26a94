"""The parts of the standard library that are written in C and call back into Python."""

import collections
import functools
import itertools
import operator
import types
from typing import Any

from oarlock.capture.polyfills import itertools as polyfills
from oarlock.capture.polyfills import library
from oarlock.capture.rules.folding import folded
from oarlock.capture.rules.table import add_rule, add_rule_with, method, replace
from oarlock.capture.state.context import Context, Tail, tail

_POLYFILLS: dict[Any, Any] = {
    itertools.count: polyfills.Count,
    itertools.repeat: polyfills.Repeat,
    method(itertools.chain, "from_iterable"): polyfills.chain_from,
    method(functools.partial, "__call__"): library.call_partial,
    method(types.SimpleNamespace, "__init__"): library.start_namespace,
    functools.cached_property.__get__: library.get_cached,
    functools.reduce: library.reduce,
    operator.methodcaller: library.method_caller,
    collections._count_elements: library.count_elements,  # type: ignore[attr-defined]
}
for _function, _polyfill in _POLYFILLS.items():
    replace(_function, _polyfill)
for _name in vars(itertools).keys() & vars(polyfills).keys():
    if not _name.startswith("_"):
        replace(getattr(itertools, _name), getattr(polyfills, _name))
add_rule_with(polyfills.index_tuples, folded, polyfills.index_tuples)
add_rule(operator.call, lambda ctx, function, /, *args, **kwargs: Tail(function, args, kwargs))


def _call_getter(ctx: Context, polyfill: Any, getter: Any, owner: Any, /) -> Any:
    return tail(polyfill, getter.__reduce__()[1], owner)


add_rule_with(method(operator.itemgetter, "__call__"), _call_getter, library.get_items)
add_rule_with(method(operator.attrgetter, "__call__"), _call_getter, library.get_attributes)
