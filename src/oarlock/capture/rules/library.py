"""The parts of the standard library that are written in C and call back into Python."""

import collections
import functools
import itertools
import operator
import types
from typing import Any

from oarlock.capture.breaks import Break
from oarlock.capture.polyfills import generators, library
from oarlock.capture.polyfills import itertools as polyfills
from oarlock.capture.rules.folding import folded
from oarlock.capture.rules.stand_ins import ITERTOOLS, public_type
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, method, replace, rule
from oarlock.capture.state.context import Context, Refused, TailCall, tail

_POLYFILLS: dict[Any, Any] = {
    itertools.count: polyfills.Count,
    itertools.repeat: polyfills.Repeat,
    method(functools.partial, "__call__"): library.call_partial,
    method(types.SimpleNamespace, "__init__"): library.start_namespace,
    functools.cached_property.__get__: library.get_cached,
    functools.reduce: library.reduce,
    operator.methodcaller: library.method_caller,
    collections._count_elements: library.count_elements,  # type: ignore[attr-defined]
}
for _function, _polyfill in _POLYFILLS.items():
    replace(_function, _polyfill)


def _make_iterator(
    ctx: Context, cls: type, polyfill: Any, /, *args: Any, **kwargs: Any
) -> TailCall:
    if cause := ctx.speculation_log.reason("real-call", cls):
        raise Refused(cause)
    return TailCall(polyfill, args, kwargs)


@rule(generators.resume_failed)
def _resume_failed(ctx: Context, generator: Any) -> Any:
    if ctx.speculation_log.has("real-call", cls := public_type(generator)):
        return FOLLOW
    reason = f"a `{cls.__name__}` is used again after an exception"
    cause = Break("outside-state", reason, ctx.user_location())
    ctx.speculation_log.restart("real-call", cls, reason=cause)


_from_iterable = method(itertools.chain, "from_iterable")
add_rule_with(_from_iterable, _make_iterator, itertools.chain, polyfills.chain_from)
for _name in vars(itertools).keys() & vars(polyfills).keys():
    if not _name.startswith("_"):
        _function = getattr(itertools, _name)
        add_rule_with(_function, _make_iterator, ITERTOOLS[_name], getattr(polyfills, _name))
add_rule_with(polyfills.index_tuples, folded, polyfills.index_tuples)
add_rule(operator.call, lambda ctx, function, /, *args, **kwargs: TailCall(function, args, kwargs))


def _call_getter(ctx: Context, polyfill: Any, getter: Any, owner: Any, /) -> Any:
    return tail(polyfill, getter.__reduce__()[1], owner)


add_rule_with(method(operator.itemgetter, "__call__"), _call_getter, library.get_items)
add_rule_with(method(operator.attrgetter, "__call__"), _call_getter, library.get_attributes)
