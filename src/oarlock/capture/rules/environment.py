"""What code can ask of the interpreter itself: a call, a class, its exception or a module."""

import builtins as python
import gc
import importlib.util
import sys
import threading
import types
import weakref
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.guards import expr
from oarlock.capture.polyfills import opcodes
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import fold, queried
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, method, rule
from oarlock.capture.state import dicts
from oarlock.capture.state.context import Context, TailCall
from oarlock.capture.state.heap import OutsideObject


@rule(opcodes.spread_call)
def _spread_call(ctx: Context, function: Any, args: Any, kwargs: Any = ABSENT) -> Any:
    items = members(ctx, args)
    if items is None:
        return FOLLOW
    keywords = {} if kwargs is ABSENT else dicts.entries_of(ctx, kwargs)
    if not all(type(name) is str for name in keywords):
        raise will_raise("a keyword is not a string")
    return TailCall(function, tuple(items), keywords)


@rule(python.__build_class__)
def _build_class(ctx: Context, body: Any, name: Any, /, *bases: Any, **options: Any) -> Any:
    """Builds a library's plain local class once, since it is the same in every call."""
    is_plain = not (bases or options or body.__closure__ or body.__code__.co_cellvars)
    if not (is_plain and ctx.frames[-1].routine.is_library):
        raise Unsupported("unknown-function", f"the class `{name}` is defined")
    return python.__build_class__(body, name)


@rule(sys.exc_info)
def _exception_info(ctx: Context, /) -> Any:
    if (error := ctx.machine.current_exception()) is None:
        return fold(ctx, sys.exc_info, (), {}, query=True)  # The caller may be handling one.
    return type(error), error, ctx.machine.get_field(error, "__traceback__")


add_rule(sys.exception, lambda ctx: _exception_info(ctx)[1])
for _query in (threading.get_ident, sys.getrecursionlimit):
    add_rule_with(_query, queried, _query)


@rule(python.__import__)
def _import(
    ctx: Context, name: Any, namespace: Any = None, _: Any = None, names: Any = (), level: Any = 0
) -> Any:
    if type(name) is str and type(level) is int and (not level or namespace.get("__package__")):
        full = importlib.util.resolve_name(
            "." * level + name, namespace["__package__"] if level else None
        )
        ctx.heap.adopt(sys.modules, path="sys.modules")
        module = dicts.get_item(ctx, sys.modules, full)
        if issubclass(type(module), types.ModuleType) and all(
            n in vars(module) for n in names or ()
        ):
            return module if names else dicts.get_item(ctx, sys.modules, full.partition(".")[0])
    raise Unsupported("unknown-function", "a module is imported for the first time")


@rule(method(weakref.ref, "__call__"))
def _dereference(ctx: Context, reference: Any, /) -> Any:
    referent = weakref.ref.__call__(reference)
    if referent is not None and any(_may_let_go(x, referent) for x in ctx.heap.journalled.values()):
        raise Unsupported("outside-state", "a weak reference is read after its object is dropped")
    origin = ctx.heap.outside[id(reference)].origin
    referent_origin = ctx.guards.read(expr.CallExpr(origin.code), f"{origin.path}()")
    return ctx.inputs.lift(referent_origin, referent)


def _may_let_go(entry: OutsideObject, value: Any) -> bool:
    """Whether the journal of an older object may replace its reference to the value."""
    if entry.written is not None:
        keys = [*entry.written, *(entry.removed or ())]
        return any(dict.get(entry.value, key) is value for key in keys)
    return any(part is value for part in gc.get_referents(entry.value))
