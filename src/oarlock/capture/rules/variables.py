"""Cells and globals, and the builtins that look at the variables of their caller."""

import types
from typing import Any

from oarlock.capture.breaks import will_raise
from oarlock.capture.interpreter.machine import Raised
from oarlock.capture.polyfills import opcodes, protocols
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.table import FOLLOW, add_rule_with, method, rule
from oarlock.capture.state import dicts, kinds, layout, objects
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.kinds import type_of
from oarlock.capture.state.values import GLOBALS

_CELL_CONTENTS = method(types.CellType, "cell_contents")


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
