"""`print`, warnings and logs. They are deferred until the graph has run, then happen in order."""

import logging
import sys
import types
import warnings
from dataclasses import dataclass
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.interpreter.tracebacks import Caller, caller_at
from oarlock.capture.rules.folding import FoldArguments, fold
from oarlock.capture.rules.metadata import as_shape
from oarlock.capture.rules.table import FOLLOW, add_rule_with, rule
from oarlock.capture.state import dicts, kinds, lists, numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.effects import log_event
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor
from oarlock.host import tensors as host
from oarlock.host.kernels import PaddleOp
from oarlock.ops.calls import PaddleCall, Slot, call, map_nest

_DEEPEST = 20


def _copied(ctx: Context, value: Any, depth: int = 0) -> Any:
    """A copy that later writes do not reach."""
    value = ctx.resolve(value)
    cls = type(value)
    if cls is SymbolicTensor and value.cls is host.Tensor:
        return tensors.new_tensor(tensors.operand_of(value))
    if cls is SymbolicScalar:
        return value
    if depth < _DEEPEST and cls in (list, tuple, host.Size):
        items = [_copied(ctx, item, depth + 1) for item in lists.contents(ctx, value)]
        return as_shape(items) if cls is host.Size else cls(items)
    if depth < _DEEPEST and cls is dict and all(map(kinds.is_constant, dicts.keys_of(ctx, value))):
        return {
            key: _copied(ctx, item, depth + 1) for key, item in dicts.entries_of(ctx, value).items()
        }
    reader = FoldArguments(ctx, print)
    real = reader.real(value)
    if reader.has_varying or reader.has_arrays:
        raise Unsupported("unknown-function", f"a {cls.__name__} is printed")
    return real


def _defer(ctx: Context, level: int, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if ctx.request.sizes_are_free:  # A saved program prints nothing.
        return
    frames = [frame for frame in ctx.frames if not frame.routine.is_polyfill] or ctx.frames
    frame = frames[-min(max(level, 1), len(frames))]
    caller = caller_at(frame.routine, frame.scope, frame.pc)
    if ctx.heap.is_forked or ctx.effects.logs_in_graph:
        _log_in_graph(ctx, caller, function, args, kwargs)
    else:
        ctx.effects.events.append((caller, function, args, kwargs))


def _log_in_graph(
    ctx: Context, caller: Caller, function: Any, args: Any, kwargs: dict[str, Any]
) -> None:
    """Adds a node that logs the call, since only the graph knows whether this line is reached."""
    inputs: list[Any] = []
    stops: list[bool] = []

    def slot(leaf: Any) -> Any:
        if type(leaf) is host.Size:
            return _Made(lambda *sizes: as_shape(sizes)), [slot(size) for size in leaf]
        if type(leaf) is SymbolicScalar and leaf.recipe:
            return _Made(leaf.recipe[0]), [slot(part) for part in leaf.recipe[1:]]
        if type(leaf) is SymbolicTensor:
            inputs.append(leaf.operand.value)
            stops.append(leaf.operand.stop_gradient)
            return Slot(len(inputs) - 1)
        if numbers.kind_of(leaf) in numbers.BUILTIN_KINDS:
            return _Made(leaf.kind), [slot(numbers.item_of(ctx, leaf))]
        if type(leaf) is SymbolicScalar and numbers.kind_of(leaf):
            inputs.append(numbers.as_value(ctx, leaf))
            return Slot(len(inputs) - 1, True, leaf.hint)
        return numbers.specialize(ctx, leaf)

    def note(*real: Any) -> None:
        flags = iter(stops)
        copies = map_nest(lambda x: _copy(x, next(flags)) if type(x) is host.Tensor else x, real)
        log_event(caller, function, _finished(copies), kwargs)

    logging = PaddleCall(PaddleOp(function.__name__, note, True), map_nest(slot, args), {})
    ctx.builder.location = ctx.user_location()
    ctx.builder.add(call, inputs, [], logging.attrs)
    ctx.effects.logs_in_graph = True


@dataclass(frozen=True)
class _Made:
    """A shape or a text passes through the graph as a pair of this and a list of arguments."""

    make: Any


def _finished(nest: Any) -> Any:
    if type(nest) is tuple and len(nest) == 2 and type(nest[0]) is _Made:
        return nest[0].make(*_finished(nest[1]))
    if type(nest) is dict:
        return {key: _finished(item) for key, item in nest.items()}
    return type(nest)(map(_finished, nest)) if type(nest) in (list, tuple) else nest


def _copy(tensor: Any, stop_gradient: bool) -> Any:
    copy = tensor.detach().clone()
    copy.stop_gradient = stop_gradient
    return copy


@rule(print)
def _print(ctx: Context, /, *args: Any, **kwargs: Any) -> None:
    stream = kwargs.pop("file", None)
    if (entry := ctx.heap.outside.get(id(vars(sys)))) and entry.written:
        raise Unsupported("outside-state", "`print` follows a change of `sys.stdout`")
    options = {name: numbers.specialize(ctx, _copied(ctx, value)) for name, value in kwargs.items()}
    if stream is not None:
        if (
            ctx.heap.is_forked
            or ctx.effects.logs_in_graph
            or (stream is not sys.stdout and stream is not sys.stderr)
        ):
            raise Unsupported("unknown-function", "`print` writes to a file")
        options["file"] = stream
    _defer(ctx, 1, print, _copied(ctx, args), options)


def _may_be_error(category: Any) -> bool:
    kind = category or UserWarning
    return any(entry[0] == "error" and issubclass(kind, entry[2]) for entry in warnings.filters)


@rule(warnings.warn)
def _warn(
    ctx: Context, message: Any, category: Any = None, stacklevel: Any = 1, **others: Any
) -> None:
    is_error = fold(ctx, _may_be_error, (category,), {}, query=True)
    if others or numbers.specialize(ctx, is_error):
        raise will_raise("a filter may turn this warning into an error")
    level = numbers.specialize(ctx, stacklevel)
    _defer(ctx, level, warnings.warn, _copied(ctx, (message, category)), {})


def _log_record(ctx: Context, name: str, logger: Any, /, *args: Any, **kwargs: Any) -> Any:
    entry, depth = ctx.heap.outside.get(id(logger)), kwargs.pop("stacklevel", 1)
    if entry is None or type(logger) not in (logging.Logger, logging.RootLogger) or kwargs:
        return FOLLOW
    code, path = entry.origin
    if name == "debug":  # Paddle's attention logs why it has no fast kernel, and nobody listens.
        origin = ctx.guards.read(f"{code}.isEnabledFor({logging.DEBUG})", f"whether {path} debugs")
        if not ctx.inputs.lift(origin, logger.isEnabledFor(logging.DEBUG)):
            return None
    emit = types.MethodType(getattr(logging.Logger, name), ctx.inputs.pin(entry.origin, logger))
    _defer(ctx, numbers.specialize(ctx, depth), emit, _copied(ctx, args), {})
    return None


for _name in ("log", "debug", "info", "warning", "error", "critical"):
    add_rule_with(getattr(logging.Logger, _name), _log_record, _name)
