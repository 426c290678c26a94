"""Guards what a trace has assumed of strides, which it knows only at the hints of its sizes.

Eager's `reshape` gives a view if the strides allow it, and else a copy. That can differ from size
to size. It seldom shows, so a guard asks Paddle's own kernels only where it does. Where no
guard can tell, the result is linked to the argument: see `state.aliasing`.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import dropwhile
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state.provenance import CONTIGUOUS, Reader
from oarlock.capture.state.speculation import Site
from oarlock.capture.state.values import Storage, SymbolicTensor
from oarlock.graph import Polynomial, Symbol, sizes
from oarlock.host import eager
from oarlock.host.kernels import GETITEM
from oarlock.ops.calls import leaves, map_nest, operands_in
from oarlock.ops.formulas import op_def
from oarlock.ops.operands import Operand, Scalar, ViewCall
from oarlock.ops.subscripts import addressed_axes

if TYPE_CHECKING:
    from oarlock.capture.state.context import Context

_MOST_ANSWERS = 1024


class ViewAssumption(NamedTuple):
    """A view-or-copy assumption: at the hints, the last of `views` viewed `source` or copied it."""

    source: Storage
    contents: Operand
    views: tuple[ViewCall, ...]
    result: Storage
    is_taken_again: bool  # If it leaves the graph, the real kernel makes it.
    site: Site


class ViewAssumptions:
    """The view-or-copy assumptions of a trace."""

    def __init__(self, ctx: "Context") -> None:
        self.ctx = ctx
        self._by_storage: dict[Storage, list[ViewAssumption]] = {}
        self._guarded: dict[Hashable, tuple[ViewCall, ...]] = {}  # By `id`, and the question.

    def after_call(
        self, base: SymbolicTensor, call: ViewCall, result: SymbolicTensor, operand: Operand
    ) -> SymbolicTensor:
        """Notes whether a kernel gave a view or a copy. `result` holds `operand`."""
        source = base.storage
        if not source.may_be_strided and not _may_be_strided(source.contents, base.views):
            return result
        if self.ctx.speculation_log.has("linked-reshape", site := self.ctx.site()):
            return self._linked(base, call, operand)
        is_view = len(result.views) > len(base.views)
        views = result.views if is_view else (*base.views, call)
        assumption = ViewAssumption(source, source.contents, views, result.storage, is_view, site)
        for storage in {source, result.storage}:
            self._by_storage.setdefault(storage, []).append(assumption)
        return result

    def _linked(self, base: SymbolicTensor, call: ViewCall, operand: Operand) -> SymbolicTensor:
        """A result that may or may not share the memory of `base`, as after a branch."""
        table, is_reshape = self.ctx.aliases.provenance, op_def(call.op.name).is_reshape
        table.add_view(call)
        step = table.of_view(call) if is_reshape else (CONTIGUOUS,) * table.is_enabled
        links, provenance = self.ctx.aliases.link(base.storage), table.of_tensor(base) + step
        storage = Storage(replace(operand, strides=None), None, links, provenance, is_reshape)
        return SymbolicTensor(eager.Tensor, storage)

    def before_write(self, tensor: SymbolicTensor) -> None:
        for alias in tensor.storage.aliases:
            for assumption in self._by_storage.get(alias, ()):
                if not self._guard_assumption(assumption):
                    self._link_if_seen(assumption, self.ctx.reachable(tensor))

    def before_exit(self, reached: Collection[SymbolicTensor]) -> None:
        """Guards the assumptions that escape: real code may write one tensor and read another."""
        seen = {alias for tensor in reached for alias in tensor.storage.aliases}
        seen |= {x.storage for _, x in self.ctx.inputs.tensors.values() if self._by_storage}
        for storage, view_assumptions in self._by_storage.items():
            for assumption in view_assumptions if storage in seen else ():
                if assumption.is_taken_again or assumption.source.aliases.isdisjoint(seen):
                    continue
                is_result = assumption.result is storage
                is_reached = is_result and any(storage in x.storage.aliases for x in reached)
                if is_reached and not self._guard_assumption(assumption):
                    self._link_if_seen(assumption, reached)

    def _link_if_seen(self, assumption: ViewAssumption, visible: Iterable[Any]) -> None:
        """Restarts to link the call's result to its argument, if both are still visible."""
        last, sources = assumption.views[-1], assumption.source.aliases
        has_source = any(source.origin for source in sources)
        is_copy = assumption.result is not assumption.source
        has_result = not is_copy and not assumption.is_taken_again  # The very tensor.
        for x in visible:
            if type(x) is SymbolicTensor:
                is_result = is_copy and assumption.result in x.storage.aliases
                is_result = is_result or any(view is last for view in x.views)
                has_result |= is_result
                has_source |= not is_result and not sources.isdisjoint(x.storage.aliases)
        if has_source and has_result:
            self.ctx.speculation_log.restart("linked-reshape", assumption.site)

    def guard_contiguity(self, tensor: SymbolicTensor) -> None:
        storage = tensor.storage
        if storage.may_be_strided or _may_be_strided(storage.contents, tensor.views):
            words = "a view is contiguous, or is not, as it was"
            if not self._guard(storage, storage.contents, tensor.views, _is_contiguous, words):
                reason = "whether a tensor is contiguous depends on the path, or on a size"
                raise Unsupported("unsupported-op", reason)

    def _guard_assumption(self, assumption: ViewAssumption) -> bool:
        words = f"`{assumption.views[-1].op.name}` gives a view, or a copy, as it did"
        return self._guard(
            assumption.source, assumption.contents, assumption.views, _shares_memory, words
        )

    def _guard(
        self,
        storage: Storage,
        contents: Operand,
        views: tuple[ViewCall, ...],
        question: Callable[[int, Any], bool],
        words: str,
    ) -> bool:
        """Guards the answer to `question`. False if that is not known before the graph runs."""
        ctx = self.ctx
        arguments = [(view.args, view.kwargs) for view in views]
        shapes = [contents.value.shape, *(view.base.value.shape for view in views)]
        mentioned = sizes.symbols_in([shapes, arguments])
        symbols = sorted(mentioned, key=lambda symbol: symbol.serial)
        is_early = all(symbol in ctx.inputs.symbol_origins for symbol in symbols)
        if storage.may_be_strided and (symbols or contents.strides is None):
            return False
        if not symbols or any(len(operands_in(nest)) > 1 for nest in arguments):
            return not symbols
        if not is_early:
            if not (ctx.request.sizes_are_free and set(symbols) <= set(ctx.graph.body.binds)):
                return False
            answer = _answerer(contents, views, symbols, question)
            return len({answer(contents.strides, *x) for x in _samples(symbols)} - {None}) < 2
        if (key := (id(views), question)) in self._guarded:
            return True
        self._guarded[key] = views
        answer = _answerer(contents, views, symbols, question)
        strides, constant = contents.strides, ctx.guards.constant
        known = answer(strides, *(symbol.hint for symbol in symbols))
        origins = [ctx.inputs.symbol_origins[symbol]() for symbol in symbols]
        codes = [constant(strides), *(origin.code for origin in origins)]
        if strides and storage.origin:  # Those of an input vary with its sizes.
            codes[0] = f"{constant(tuple)}({storage.origin.code}.strides)"
        ctx.guards.require(f"{constant(answer)}({', '.join(codes)}) is {known}", words)
        return True


def may_be_strided(tensor: SymbolicTensor, operand: Operand, read: Reader = getattr) -> bool:
    """Whether a tensor that holds `operand` is strided at some size, or on some path."""
    storage, views = read(tensor, "storage"), read(tensor, "views")
    if operand.strides is not None or read(storage, "may_be_strided"):
        return True
    contents = read(storage, "contents")
    if not _may_be_strided(contents, views):
        return False
    return bool(sizes.symbols_in([operand.value.shape, *(x.base.value.shape for x in views)]))


def _keeps_contiguous(view: ViewCall) -> bool:
    """Whether a view keeps contiguity: it is a reshape, or takes adjacent rows."""
    if view.is_whole:
        return True
    if view.op.name != GETITEM:
        return op_def(view.op.name).is_reshape
    shape = view.base.value.shape
    axes = addressed_axes(view.arguments["subscript"], len(shape))
    items = [item for axis, item in axes if item is not None and shape[axis] != 1]
    first, *rest = [*dropwhile(lambda item: type(item) is not slice, items), slice(None)]
    return first.step in (None, 1) and all(item == slice(None) for item in rest)


def _may_be_strided(contents: Operand, views: tuple[ViewCall, ...]) -> bool:
    return contents.strides is not None or not all(map(_keeps_contiguous, views))


def _shares_memory(memory: int, tensor: Any) -> bool:
    return eager.memory_of(tensor) == memory


def _is_contiguous(_: int, tensor: Any) -> bool:
    return bool(tensor.is_contiguous())


def _samples(symbols: list[Symbol]) -> list[list[int]]:
    """Values of the free sizes of a saved model, at which strides are likely to fit otherwise."""
    hints = [symbol.hint for symbol in symbols]
    varied = [[*hints[:i], n, *hints[i + 1 :]] for i, x in enumerate(hints) for n in (1, x + 1)]
    return [hints, [1] * len(hints), *varied]


def _answerer(
    contents: Operand,
    views: tuple[ViewCall, ...],
    symbols: list[Symbol],
    question: Callable[[int, Any], bool],
) -> Callable[..., bool | None]:
    """A function of strides and symbol values that asks `question` of a made-up tensor's views."""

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
                results = leaves(view.op.function(*args, **kwargs))
                tensor = [x for x in results if isinstance(x, eager.Tensor)][view.position]
        except Exception:  # The sizes do not fit, and some other guard will say so.
            return None
        return None if 0 in tensor.shape else question(memory, tensor)

    return answer
