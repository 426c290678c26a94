"""Guards what a trace has assumed of strides, which it knows only at the hints of its sizes.

Eager's `reshape` gives a view if the strides allow it, and else a copy. That can differ from size
to size. It seldom shows, so a guard asks Paddle's own kernels only where it does.
"""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state.context import Context, Restart, Site
from oarlock.capture.state.values import Storage, SymbolicTensor
from oarlock.graph import Polynomial, Symbol, sizes
from oarlock.host import eager
from oarlock.ops.calls import leaves, map_nest, operands_in
from oarlock.ops.operands import Operand, Scalar, View
from oarlock.ops.traits import traits_of

_MOST_ANSWERS = 1024


class Doubt(NamedTuple):
    """The last of `views` gave a view of `source` at the hints, or else a copy in `result`."""

    source: Storage
    contents: Operand
    views: tuple[View, ...]
    result: Storage
    is_taken_again: bool  # If it leaves the graph, the real kernel makes it.
    site: Site


def before_call(ctx: Context) -> None:
    """Of a kernel that gives a view or a copy, as the strides allow."""
    if ctx.lessons.real_reshapes and ctx.site() in ctx.lessons.real_reshapes:
        reason = "a size from data decides whether this is a view, and a later write could tell"
        raise Unsupported("aliased-write", reason)


def after_call(ctx: Context, base: SymbolicTensor, call: View, result: SymbolicTensor) -> None:
    source = base.storage
    if _may_be_strided(source.contents, base.views):
        is_view = len(result.views) > len(base.views)
        views = result.views if is_view else (*base.views, call)
        doubt = Doubt(source, source.contents, views, result.storage, is_view, ctx.site())
        for storage in {source, result.storage}:
            ctx.doubts.setdefault(storage, []).append(doubt)


def before_write(ctx: Context, tensor: SymbolicTensor) -> None:
    for own in tensor.storage.aliases:
        for doubt in ctx.doubts.get(own, ()):
            if not _guard_doubt(ctx, doubt):
                roots = [tensor, *ctx.frame_roots(), *ctx.heap.roots()]
                _leave_to_eager(ctx, doubt, ctx.heap.reachable(roots))


def before_exit(ctx: Context, reached: Collection[SymbolicTensor], is_break: bool) -> None:
    """Real code may write to one tensor that it can see, and read another."""
    seen = {own for tensor in reached for own in tensor.storage.aliases}
    for storage, doubts in ctx.doubts.items():
        for doubt in doubts if storage in seen else ():
            is_pair = doubt.result is storage and (doubt.source.origin or doubt.source in seen)
            if is_pair and not doubt.is_taken_again and not _guard_doubt(ctx, doubt) and is_break:
                _leave_to_eager(ctx, doubt, reached)


def _leave_to_eager(ctx: Context, doubt: Doubt, visible: Iterable[Any]) -> None:
    """Makes the call a break, if both its argument and its result can still be seen."""
    last = doubt.views[-1]
    if last.base.strides is None or ctx.request.sizes_are_free:
        return
    has_source, has_result = doubt.source.origin is not None, False
    for x in visible:
        if type(x) is SymbolicTensor:
            is_result = doubt.result is not doubt.source and doubt.result in x.storage.aliases
            is_result = is_result or any(view is last for view in x.views)
            has_result |= is_result
            has_source |= not is_result and doubt.source in x.storage.aliases
    if has_source and has_result:
        ctx.lessons.real_reshapes.add(doubt.site)
        raise Restart


def guard_contiguity(ctx: Context, tensor: SymbolicTensor) -> None:
    storage = tensor.storage
    if _may_be_strided(storage.contents, tensor.views):
        words = "a view is contiguous, or is not, as it was"
        _guard(ctx, storage, storage.contents, tensor.views, _is_contiguous, words)


def _may_be_strided(contents: Operand, views: tuple[View, ...]) -> bool:
    keeps_order = all(traits_of(view.kernel.name).is_reshape for view in views)
    return contents.strides is not None or not keeps_order


def _guard_doubt(ctx: Context, doubt: Doubt) -> bool:
    words = f"`{doubt.views[-1].kernel.name}` gives a view, or a copy, as it did"
    return _guard(ctx, doubt.source, doubt.contents, doubt.views, _shares_memory, words)


def _shares_memory(memory: int, tensor: Any) -> bool:
    return eager.memory_of(tensor) == memory


def _is_contiguous(_: int, tensor: Any) -> bool:
    return bool(tensor.is_contiguous())


def _guard(
    ctx: Context,
    storage: Storage,
    contents: Operand,
    views: tuple[View, ...],
    question: Callable[[int, Any], bool],
    words: str,
) -> bool:
    """False if the answer hangs on something that is not known before the graph runs."""
    arguments = [(view.args, view.kwargs) for view in views]
    shapes = [contents.value.shape, *(view.base.value.shape for view in views)]
    found = sizes.symbols_in([shapes, arguments])
    symbols = sorted(found, key=lambda symbol: symbol.serial)
    is_early = all(symbol in ctx.symbol_origins for symbol in symbols)
    if not symbols or not is_early or any(len(operands_in(own)) > 1 for own in arguments):
        return not symbols
    if (key := (id(views), question)) in ctx.asked_views:
        return True
    ctx.asked_views[key] = views
    answer = _answerer(contents, views, symbols, question)
    strides, constant = contents.strides, ctx.guards.constant
    known = answer(strides, *(symbol.hint for symbol in symbols))
    origins = [ctx.symbol_origins[symbol]() for symbol in symbols]
    codes = [constant(strides), *(origin.code for origin in origins)]
    if strides and storage.origin:  # Those of an input vary with its sizes.
        codes[0] = f"{constant(tuple)}({storage.origin.code}.strides)"
    ctx.guards.require(f"{constant(answer)}({', '.join(codes)}) is {known}", words)
    return True


def _answerer(
    contents: Operand,
    views: tuple[View, ...],
    symbols: list[Symbol],
    question: Callable[[int, Any], bool],
) -> Callable[..., bool | None]:
    """Takes the strides and the symbols' values, and takes the views of a made-up tensor."""

    @lru_cache(_MOST_ANSWERS)
    def answer(strides: tuple[int, ...] | None, *numbers: int) -> bool | None:
        values = dict(zip(symbols, numbers, strict=True))

        def real(leaf: Any) -> Any:
            if type(leaf) is Polynomial:
                return sizes.evaluate(leaf, values)
            return tensor if type(leaf) is Operand else leaf.hint if type(leaf) is Scalar else leaf

        try:
            shape = map_nest(real, contents.value.shape)
            tensor = eager.filled(shape, 0, contents.value.dtype, contents.device)
            tensor = eager.with_strides(tensor, strides) if strides else tensor
            memory = eager.memory_of(tensor)
            for view in views:
                args, kwargs = map_nest(real, (view.args, view.kwargs))
                results = leaves(view.kernel.function(*args, **kwargs))
                tensor = [x for x in results if isinstance(x, eager.Tensor)][view.position]
        except Exception:  # The sizes do not fit, and some other guard will say so.
            return None
        return None if 0 in tensor.shape else question(memory, tensor)

    return answer
