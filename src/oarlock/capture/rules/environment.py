"""What code asks of the interpreter: variables, a call, a class, its exception or a module."""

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
from oarlock.capture.interpreter.machine import Raised
from oarlock.capture.polyfills import opcodes, protocols
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import fold, queried
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, method, rule
from oarlock.capture.state import dicts, kinds, layout, objects
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.kinds import type_of
from oarlock.capture.state.values import GLOBALS

_CELL_CONTENTS = method(types.CellType, "cell_contents")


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


@rule(opcodes.read_cell)
def _read_cell(ctx: Context, cell: types.CellType) -> Any:
    entry = ctx.heap.outside.get(id(cell))
    if entry and entry.is_constant and not entry.fields and ctx.frames[-1].routine.is_library:
        # What a library's decorator closes over: the function that it wraps, and its options.
        value = layout.get_field(cell, _CELL_CONTENTS)
        if type(value) in (types.FunctionType, str):
            return ctx.inputs.trust(value)
    return objects.get_field(ctx, cell, _CELL_CONTENTS)


@rule(opcodes.write_cell)
def _write_cell(ctx: Context, cell: types.CellType, value: Any) -> None:
    objects.set_field(ctx, cell, _CELL_CONTENTS, value)


@rule(opcodes.load_global)
def _load_global(ctx: Context, namespace: Any, builtins: Any, name: str) -> Any:
    if ctx.frames[-1].routine.is_polyfill:
        return ctx.inputs.trust(opcodes.load_global(namespace, builtins, name))
    for table in (namespace, builtins):
        ctx.heap.adopt(table, path=GLOBALS)
        if (value := dicts.get_item(ctx, table, name)) is not ABSENT:
            return value
    raise Raised(NameError(f"name {name!r} is not defined", name=name))


@rule(locals)
def _locals(ctx: Context, /) -> Any:
    frame = ctx.frames[-1]
    frame.locals[:] = [ctx.inputs.read(value) for value in frame.locals]
    return frame.variables(lambda cell: _read_cell(ctx, cell))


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
    """`eval` or `exec`, given the frame's namespaces, since the real call cannot see the frame."""
    if options or any(namespace is not None for namespace in namespaces[:1]):
        return FOLLOW
    local_names = namespaces[1] if namespaces[1:] and namespaces[1] is not None else _locals(ctx)
    return tail(function, source, _globals(ctx), local_names)


add_rule_with(eval, _evaluate, eval)
add_rule_with(exec, _evaluate, exec)


@rule(globals)
def _globals(ctx: Context, /) -> Any:
    return ctx.machine.namespace(ctx.frames[-1])


@rule(super)
def _super(ctx: Context, /, *args: Any) -> Any:
    read = ctx.inputs.read
    args = args or ctx.frames[-1].super_arguments(lambda cell: _read_cell(ctx, read(cell))) or ()
    if len(args) != 2 or not issubclass(type(args[0]), type):
        raise will_raise("`super` has no class or no instance")
    start, owner = args[0], ctx.resolve(read(args[1]))
    is_on_class = issubclass(type(owner), type) and start in kinds.mro(owner)
    cls = owner if is_on_class else type_of(owner)
    if start not in kinds.mro(cls):
        raise will_raise("the instance given to `super` is of another class")
    proxy = ctx.heap.track(protocols.Super())
    proxy.__thisclass__, proxy.__self__, proxy.__self_class__ = start, owner, cls
    return proxy
