"""What code can ask of the interpreter itself: its frame, its exception and its modules."""

import builtins as python
import importlib.util
import sys
import threading
import types
import weakref
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.interpreter.eager import local_variables
from oarlock.capture.polyfills import opcodes
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.attributes import read_cell
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import fold
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, method, rule
from oarlock.capture.state import dicts, forms, kinds
from oarlock.capture.state.context import Context, Tail, tail
from oarlock.capture.state.lifting import lift, read


@rule(opcodes.spread_call)
def _spread_call(ctx: Context, function: Any, args: Any, kwargs: Any = ABSENT) -> Any:
    items = members(ctx, args)
    if items is None:
        return FOLLOW
    keywords = {} if kwargs is ABSENT else dicts.entries_of(ctx, kwargs)
    if not all(type(name) is str for name in keywords):
        raise will_raise("a keyword is not a string")
    return Tail(function, tuple(items), keywords)


@rule(locals)
def _locals(ctx: Context, /) -> Any:
    frame = ctx.frames[-1]
    frame.locals[:] = [read(ctx, value) for value in frame.locals]
    return local_variables(frame, lambda cell: read_cell(ctx, cell))


@rule(vars)
def _vars(ctx: Context, /, *owner: Any) -> Any:
    if not owner:
        return _locals(ctx)
    if not kinds.type_of(owner[0]).__dictoffset__:
        return FOLLOW
    return tail(getattr, owner[0], "__dict__")


@rule(dir)
def _dir(ctx: Context, /, *owner: Any) -> Any:
    return FOLLOW if owner else sorted(_locals(ctx))


def _evaluate(ctx: Context, function: Any, source: Any, /, *namespaces: Any, **options: Any) -> Any:
    """The real call cannot see the frame, so it is given the frame's namespaces."""
    if options or any(namespace is not None for namespace in namespaces[:1]):
        return FOLLOW
    own = namespaces[1] if namespaces[1:] and namespaces[1] is not None else _locals(ctx)
    return tail(function, source, _globals(ctx), own)


add_rule_with(eval, _evaluate, eval)
add_rule_with(exec, _evaluate, exec)


@rule(python.__build_class__)
def _build_class(ctx: Context, body: Any, name: Any, /, *bases: Any, **options: Any) -> Any:
    """A library's plain local class is the same every time, so one serves all calls."""
    is_plain = not (bases or options or body.__closure__ or body.__code__.co_cellvars)
    if not (is_plain and ctx.frames[-1].routine.is_library):
        raise Unsupported("unknown-function", f"the class `{name}` is defined")
    return python.__build_class__(body, name)


@rule(globals)
def _globals(ctx: Context, /) -> Any:
    return ctx.machine.namespace(ctx.frames[-1])


@rule(sys.exc_info)
def _exception_info(ctx: Context, /) -> Any:
    if (error := ctx.machine.current_exception()) is None:
        return fold(ctx, sys.exc_info, (), {}, query=True)  # The caller may be handling one.
    return type(error), error, ctx.machine.get_field(error, "__traceback__")


add_rule(sys.exception, lambda ctx: _exception_info(ctx)[1])
for _query in (threading.get_ident, sys.getrecursionlimit):
    add_rule_with(_query, lambda ctx, query: fold(ctx, query, (), {}, query=True), _query)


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
    origin = ctx.heap.outside[id(reference)].origin
    found = ctx.guards.read(forms.Call(origin.code), f"{origin.path}()")
    return lift(ctx, found, weakref.ref.__call__(reference))
