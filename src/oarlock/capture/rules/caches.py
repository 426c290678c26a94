"""Functions under `functools.lru_cache`.

Guards look into the cache without calling the function. A hit is one more value from outside. A
miss is a break, so that the function runs in its place among the effects and random draws.
"""

import functools
import sys
import types
from typing import Any

import paddle

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.guards import expr
from oarlock.capture.interpreter.frames import is_library
from oarlock.capture.rules.table import method, rule
from oarlock.capture.rules.whole_calls import whole_calls
from oarlock.capture.state import kinds, numbers
from oarlock.capture.state.context import Context
from oarlock.capture.state.keys import as_key, key_code
from oarlock.capture.state.tensors import is_grad_enabled
from oarlock.capture.state.values import SymbolicScalar
from oarlock.host.abi import CACHES, CacheView, cached_result

CachedFunction = type(functools.cache(len))
_MOST_COLD_TRACES = 6  # Of a function whose cache keeps meeting new keys.


@rule(method(CachedFunction, "__get__"))
def _bind(ctx: Context, function: Any, owner: Any, cls: Any = None, /) -> Any:
    return function if owner is None else types.MethodType(function, owner)


def _argument(ctx: Context, value: Any) -> tuple[str, Any]:
    """An expression for an argument, and its value in this call."""
    value = ctx.resolve(value)
    if type(value) is SymbolicScalar and numbers.is_early(ctx, value):
        return numbers.origin_of(ctx, value).code, value.hint
    if type(value) is tuple and not kinds.is_constant(value):
        codes, items = zip(*(_argument(ctx, item) for item in value), strict=True)
        return f"({', '.join(codes)},)", items
    return key_code(ctx, as_key(ctx, value))


def call_cached(ctx: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (entry := ctx.heap.outside.get(id(function))) is None or not CACHES():
        raise Unsupported("outside-state", "C code keeps the state of a cached function")
    guards, cache = ctx.guards, CacheView(ctx.inputs.pin(entry.origin, function))
    args_code, real_args = _argument(ctx, args)
    named = {name: _argument(ctx, value) for name, value in kwargs.items()}
    kwargs_code = "{" + ", ".join(f"{name!r}: {code}" for name, (code, _) in named.items()) + "}"
    real_kwargs = {name: value for name, (_, value) in named.items()}

    name = getattr(cache.wrapped, "__name__", "a cached function")
    path = ctx.inputs.call_path(name)
    key, table = cache.key(real_args, real_kwargs), guards.constant(cache.table)
    is_fixed = kinds.is_constant((*args, *kwargs.values()))
    computed = f"{guards.constant(cache.key)}({args_code}, {kwargs_code})"
    code = guards.constant(key) if is_fixed else guards.read(computed, f"the key of {path}").code
    asking = f"(*{args_code}, **{kwargs_code})"

    if _is_of_library(function, cache) or (ctx.request.sizes_are_free and key not in cache.table):
        result = _call_now(ctx, function, cache, real_args, real_kwargs)
        return ctx.inputs.lift(guards.read(guards.constant(function) + asking, path), result)
    if key not in cache.table:
        guards.require(expr.HasKey(table, code, False), f"{path} is not in the cache")
        if ctx.heap.is_forked or whole_calls(ctx):
            _remember_miss(ctx, function, key)
        raise Unsupported("cache-miss", f"`{name}` has no result in its cache for these arguments")
    origin, result = guards.read(expr.Item(table, code), path), cache.table[key]
    if cache.is_bounded:
        origin, result = (
            guards.read(guards.call(cached_result, origin.code), path),
            cached_result(result),
        )
    # The cache has to see the hit, which decides what it evicts.
    if ctx.heap.is_forked or whole_calls(ctx) or ctx.autograd.open_backwards:
        guards.read(guards.constant(function) + asking, path)
    else:
        ctx.effects.defer(function, *args, **kwargs)
    varies = SymbolicScalar in map(type, (*args, *kwargs.values()))
    return ctx.inputs.lift(origin, result, varies)


def _remember_miss(ctx: Context, function: Any, key: Any) -> None:
    """Notes a miss, so that a restart breaks before this call, but only while the cache is cold."""
    misses = ctx.inputs.history.setdefault("<cache misses>", [0])
    if misses[0] < _MOST_COLD_TRACES:
        misses[0] += 1
        ctx.speculation_log.record("cache-miss", (function, key))


def guard_misses(ctx: Context) -> None:
    guards = ctx.guards
    for function, key in ctx.speculation_log.sites("cache-miss"):
        test = expr.HasKey(guards.constant(CacheView(function).table), guards.constant(key), False)
        guards.require(test, "a cached function has not yet been called with these arguments")


def _is_of_library(function: Any, cache: CacheView) -> bool:
    """Whether a library caches the function itself, as it does only with pure ones."""
    wrapped = cache.wrapped
    if type(wrapped) is not types.FunctionType or not is_library(wrapped.__code__):
        return False
    return getattr(sys.modules.get(wrapped.__module__), wrapped.__name__, None) is function


def _call_now(ctx: Context, function: Any, cache: CacheView, args: Any, kwargs: Any) -> Any:
    has_effects = ctx.heap.journalled or ctx.effects.written_inputs
    if has_effects and not _is_of_library(function, cache):
        raise Unsupported("outside-state", "a cached function is first called after other effects")
    try:
        with paddle.set_grad_enabled(is_grad_enabled(ctx)):
            return function(*args, **kwargs)
    except Exception:
        raise will_raise("a cached function raises") from None
