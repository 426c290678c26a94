"""Traces a call as one graph from its tensors to its result, for saving and for inspection."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from paddle.distributed.fleet.meta_parallel import RNGStatesTracker

from oarlock.capture.breaks import Break, ConversionError
from oarlock.capture.control import arm_sizes
from oarlock.capture.kept_state import KeptState
from oarlock.capture.rules.table import FOLLOW, rule
from oarlock.capture.segments import ENTRY, Segment, attempts
from oarlock.capture.state import dicts, kinds, layout, lists, numbers, tensors
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.inputs import Request
from oarlock.capture.state.values import Symbolic, SymbolicScalar, SymbolicTensor
from oarlock.graph import Graph, Value
from oarlock.transforms.dead_code import remove_dead_code


@dataclass(frozen=True)
class Output:
    """Stands for a result of the graph in the nest that the function returns."""

    index: int


class WholeCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: Any
    request: Request


@dataclass(frozen=True)
class WholeTrace:
    graph: Graph
    tensors: list[Any]  # The real one behind each input of the graph.
    structure: Any  # Lists, tuples and dicts of `Output`s and constants.
    changed: list[Any]  # Inputs that the call gives new contents: the last results of the graph.
    call: WholeCall
    changes_state: bool  # Other than by writing to tensors.


def check_methods(methods: Sequence[WholeTrace]) -> None:
    """Raises ConversionError if one leaves state for another that a saved model cannot keep."""
    for writer, reader in itertools.permutations(methods, 2):
        if writer.changes_state:
            request = reader.call.request
            free_axes = {**request.free_axes, **writer.call.request.free_axes}
            oracle = request.hint_oracle or writer.call.request.hint_oracle
            request = replace(request, history={}, free_axes=free_axes, hint_oracle=oracle)
            trace_whole(reader.call._replace(request=request), between=writer.call)


def trace_whole(call: WholeCall, between: WholeCall | None = None) -> WholeTrace:
    """Raises ConversionError at a break. Effects on all but its tensors are left out.

    A model that is being saved is refused if those would change what a later call computes,
    also after another call `between` the two.
    """
    request = call.request

    def traced_call(ctx: Context, results: list[Value], call: WholeCall = call) -> Any:
        ending = Segment(ctx, ENTRY, (call.function, call.args, call.kwargs, None, None)).explore()
        if ending.stop:
            raise ConversionError(ending.stop)
        return _structure(ctx, ending.result, results)

    def attempt(ctx: Context) -> WholeTrace:
        is_saved = request.least_size == 0
        for site in ctx.speculation_log.sites("unroll") if is_saved else ():
            cause = ctx.speculation_log.reason("unroll", site)
            if cause and not ctx.request.enters_loops and cause.name == "paths-disagree":
                raise ConversionError(cause)  # Rather than unroll the loop.
        results: list[Value] = []
        structure = traced_call(ctx, results)
        if len(ctx.inputs.tensors) != len(ctx.graph.inputs):
            reason = "the graph depends on a number that Python computes anew for each call"
            raise ConversionError(Break("varying-value", reason, None))
        state = KeptState(ctx, [(x.args, x.kwargs) for x in (call, between) if x])
        changes_state = is_saved and state.is_changed()
        changes = list(state.changes().values())
        ctx.graph.body.results = results + [value for _, value in changes]
        reals = [real for real, _ in ctx.inputs.tensors.values()]
        if is_saved:
            arm_sizes.annotate(ctx)
        graph, premises = remove_dead_code(ctx.graph), ctx.builder.premises

        def again() -> list[Value]:
            later: list[Value] = []
            traced_call(ctx, later)
            return later

        def other() -> None:
            assert between is not None
            # Its arguments may have the same names, and must not seem to vary.
            history, ctx.inputs.history = ctx.inputs.history, {}
            traced_call(ctx, [], between)
            ctx.inputs.history = history

        if is_saved:
            state.check(results, again, other if between else None)
            ctx.builder.assume(premises)
        changed = [real for real, _ in changes]
        return WholeTrace(graph, reals, structure, changed, call, changes_state)

    try:
        return attempts(request, attempt)
    except ConversionError as error:
        if error.cause.name != "paths-disagree" or request.least_size:
            raise
    # With no trip of a loop, its result may still be None. No file can return that.
    entering = replace(request, enters_loops=True)
    try:
        return attempts(entering, attempt)
    except ConversionError as error:
        if error.cause.name != "paths-disagree":
            raise
        # After `if length > self.cached_length`, only an empty input finds no table.
        with contextlib.suppress(ConversionError):
            filling = replace(entering, fills_caches=True)
            trace = attempts(filling, attempt)
            if trace.changes_state:
                return trace
        raise


@rule(RNGStatesTracker.rng_state)
def _named_generator(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    """A saved model draws from the generator of whatever runs it."""
    return tail(contextlib.nullcontext) if ctx.request.sizes_are_free else FOLLOW


def _structure(ctx: Context, value: Any, results: list[Value], depth: int = 0) -> Any:
    cls = type(value)
    if cls is SymbolicTensor or (cls is SymbolicScalar and numbers.kind_of(value)):
        is_tensor = cls is SymbolicTensor
        results.append(
            tensors.operand_of(value).value if is_tensor else numbers.as_value(ctx, value)
        )
        return Output(len(results) - 1)
    if issubclass(cls, Symbolic) or lists.is_growing(ctx, value) or depth > 100:
        reason = "the structure of the result depends on a tensor"
        raise ConversionError(Break("paths-disagree", reason, ctx.builder.location))

    def inner(item: Any) -> Any:
        return _structure(ctx, item, results, depth + 1)

    if kinds.is_constant(value):
        return value
    if issubclass(cls, list | tuple):
        items = [inner(item) for item in lists.contents(ctx, value)]
        return items if issubclass(cls, list) else tuple(items)
    if issubclass(cls, dict):
        return {key: inner(item) for key, item in dicts.entries_of(ctx, value).items()}
    if not ctx.heap.is_mutable(value):
        return None
    fields = {field.__name__: item for field, item in layout.snapshot(value).fields.items()}
    return inner(fields | (layout.attribute_dict(value) or {}))
