"""The sizes of a call's results, when symbols or data decide them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from oarlock.graph import (
    Block,
    Builder,
    Condition,
    DType,
    Graph,
    Polynomial,
    Shape,
    Size,
    Symbol,
    Value,
    current_builder,
    sizes,
)
from oarlock.graph.hint_policy import FAR, MOST_ELEMENTS, UNKNOWN_SIZE_HINT, scaled, spread
from oarlock.host.kernels import GETITEM, attribute_positions
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall, Slot, attribute_key, fill_slots, leaves, operands_in
from oarlock.ops.formulas import expand, op_def
from oarlock.ops.inference.probing import Probe, ProbedTensor
from oarlock.ops.operands import KernelRaises, Scalar, Unrecordable
from oarlock.ops.registry import Declined, applied

Shapes: TypeAlias = list[tuple[int, ...]]


class _Derived(NamedTuple):
    shapes: list[Shape]
    conditions: list[Condition]  # Under which the shapes are right.
    inner: set[Symbol]  # The symbols that the formula binds.


# They go with their builder, since the keys hold its graph's symbols and arrays.
_derivations: WeakKeyDictionary[Builder, dict[Any, _Derived | None]] = WeakKeyDictionary()


def result_shapes(
    probe: Probe, call: PaddleCall, inputs: Sequence[Value]
) -> tuple[list[Shape], list[Symbol]]:
    """The shapes of the call's results, and the symbols among them that only a run settles."""
    seen = _shapes_seen(probe, call.results)
    arguments = leaves((probe.args, probe.kwargs))
    known = [arguments, [value.shape for value in inputs], list(probe.elements.values())]
    symbols = sizes.symbols_in(known)
    has_numbers = None in probe.elements.values() or any(type(x) is Scalar for x in arguments)
    has_mask, sized_by_data = _has_mask_subscript(probe), probe.definition.sized_by_data
    if not seen or not (symbols or has_numbers or has_mask or sized_by_data):
        return list(seen), []
    if has_numbers or probe.elements:
        derived = _derive(call, inputs, seen)
    else:
        key = attribute_key(call), *(value.type for value in inputs)
        derivations = _derivations.setdefault(current_builder(), {})
        if key not in derivations:
            derivations[key] = _derive(call, inputs, seen)
        derived = derivations[key]
    fresh: list[Symbol] = []
    if derived is not None:
        for condition in derived.conditions:
            current_builder().require(condition)
        return _renamed(derived, fresh), fresh
    fitted = _by_probes(probe, call.results, seen, known, has_numbers or has_mask)
    is_guess = None in probe.elements.values()

    def settled(size: Size | None, shape: tuple[int, ...], axis: int) -> Size:
        probed = shape[axis]
        if sized_by_data and sized_by_data(shape, axis):
            size, probed = None, UNKNOWN_SIZE_HINT
        if size is not None:
            return size
        # A hint of 0 or 1 would have later ops assume an empty tensor or a broadcast.
        is_poor = is_guess or (has_mask and probed < 2)
        fresh.append(Symbol(UNKNOWN_SIZE_HINT if is_poor else probed))
        return fresh[-1].size

    return [
        tuple(settled(size, probed, axis) for axis, size in enumerate(shape))
        for shape, probed in zip(fitted, seen, strict=True)
    ], fresh


def _has_mask_subscript(probe: Probe) -> bool:
    subscript = probe.arguments["subscript"] if probe.op.name == GETITEM else ()
    return any(x.value.dtype is DType.BOOL for x in operands_in(subscript))


def _shapes_seen(probe: Probe, positions: Sequence[int]) -> Shapes:
    returned = leaves(probe.outcome.result)
    return [returned[position].shape for position in positions]


def _derive(call: PaddleCall, inputs: Sequence[Value], seen: Shapes) -> _Derived | None:
    """The shapes by the kernel's formula or its shape rule, if they are those that eager showed."""
    source = current_builder().graph
    with Builder(Graph(body=Block(binds=source.body.binds))) as scratch:
        # A rule holds for all sizes, where a formula may assume that a window divides them.
        nodes, shapes = scratch.block.nodes, _by_rule(call, inputs)
        if any(sizes.hint(size) < 1 for size in leaves(shapes)) and not _agree(shapes, seen):
            # Eager rounds toward zero here, and probes would take the result for a constant.
            raise KernelRaises(f"`{call.op.name}` raises or has a window beyond its input")
        if not shapes and (expansion := expand(call, inputs)) is not None:
            nodes, shapes = expansion[0], [value.shape for value in expansion[1][: len(seen)]]
    inner = {symbol for node in nodes for symbol in node.binds}
    if list(map(len, shapes)) != list(map(len, seen)) or not (inner or _agree(shapes, seen)):
        return None
    required = [node.attrs["condition"] for node in nodes if node.op is p.require]
    outer = [condition for condition in required if not sizes.symbols_in(condition) & inner]
    return _Derived(shapes, scratch.graph.conditions + outer, inner)


def _by_rule(call: PaddleCall, inputs: Sequence[Value]) -> list[Shape]:
    rule = op_def(call.op.name).shape_rule
    if rule is None or call.kwargs or _has_varying_attribute(call):
        return []
    try:
        shapes = applied(rule, call.op.name, fill_slots(call.args, inputs), {})
    except Declined:
        return []
    return shapes if all(isinstance(size, int | Polynomial) for size in leaves(shapes)) else []


def _has_varying_attribute(call: PaddleCall) -> bool:
    """Whether an attribute, such as a stride, is a value of the graph, which rules cannot use."""
    positions = attribute_positions(call.op.name)
    settings = [x for position, x in enumerate(call.args) if position in positions]
    return any(type(x) is Slot and not x.is_number for x in leaves(settings))


def _renamed(derived: _Derived, fresh: list[Symbol]) -> list[Shape]:
    """The shapes, with a symbol of the call's own for each size that is computed inside it."""
    names: dict[Size, Size] = {}
    for size in dict.fromkeys(leaves(derived.shapes)) if derived.inner else ():
        if sizes.symbols_in(size) & derived.inner:
            fresh.append(Symbol(sizes.hint(size)))
            names[size] = fresh[-1].size
    return [tuple(names.get(size, size) for size in shape) for shape in derived.shapes]


def _agree(shapes: Sequence[Shape], seen: Shapes) -> bool:
    return [tuple(map(sizes.hint, shape)) for shape in shapes] == seen


def _by_probes(
    probe: Probe, positions: Sequence[int], seen: Shapes, known: Any, has_numbers: bool
) -> list[list[Size | None]]:
    """Each size that stays the same, or follows one size of the arguments. None for the rest."""
    candidates = {leaf for leaf in leaves(known) if isinstance(leaf, Polynomial)}
    symbols = sorted(sizes.symbols_in(known), key=lambda symbol: symbol.serial)
    trials = [(probe, seen)]
    for variants in _variants(probe, symbols, has_numbers):
        trial = next(filter(None, (_try(variant, probe, positions) for variant in variants)), None)
        if trial is None:
            return [[None] * len(shape) for shape in seen]
        trials.append(trial)
    if any(symbol.hint < FAR for symbol in symbols):  # What follows a stride seems fixed nearby.
        far = {symbol: symbol.hint + FAR * (symbol.hint < FAR) for symbol in symbols}
        trials += filter(None, [_try(replace(probe, symbols=far), probe, positions)])
    for variant in _extremes(probe, symbols):
        trials += filter(None, [_try(variant, probe, positions, fixes_ranks=False)])

    def fitting(result: int, axis: int) -> list[Size]:
        options: list[Size] = [seen[result][axis], *candidates]
        return [s for s in options if all(t.size(s) == got[result][axis] for t, got in trials)]

    def fit(result: int, axis: int) -> Size | None:
        if len(fits := fitting(result, axis)) > 1:  # As a strided height and width are, nearby.
            tied = [symbol for symbol in symbols if symbol in sizes.symbols_in(fits)]
            variant = replace(probe, symbols={s: s.hint for s in symbols} | spread(tied, 2 * FAR))
            trials.extend(filter(None, [_try(variant, probe, positions)]))
            fits = fitting(result, axis)
        return fits[0] if len(fits) == 1 else None

    return [[fit(i, axis) for axis in range(len(shape))] for i, shape in enumerate(seen)]


def _variants(probe: Probe, symbols: list[Symbol], has_numbers: bool) -> list[list[Probe]]:
    """Groups of other circumstances. The first of each group that the kernel accepts counts."""
    groups = [[replace(probe, nudge=1), replace(probe, nudge=-1)]] if has_numbers else []
    for step in (1, 2) if symbols else ():
        larger = scaled(symbols, step + 1)
        if _is_too_large(replace(probe, symbols=larger), probe):
            larger |= {symbol: symbol.hint >> step for symbol in symbols if symbol.hint >= FAR}
        groups.append([replace(probe, symbols=x) for x in (spread(symbols, step), larger)])
    return groups


def _extremes(probe: Probe, symbols: list[Symbol]) -> list[Probe]:
    """Probes at extreme sizes, which show a minimum of two. A saved model cannot guard a fit."""
    inputs, hints = current_builder().graph.body.binds, {symbol: symbol.hint for symbol in symbols}
    free = [symbol for symbol in symbols if symbol.low == 0 and symbol in inputs]
    beyond = 1 + max(map(sizes.hint, leaves([x.value.shape for x in probe.operands])), default=0)
    return [replace(probe, symbols=hints | {s: size}) for s in free for size in (1, beyond)]


def _is_too_large(variant: Probe, probe: Probe) -> bool:
    def elements(trial: Probe) -> int:
        return sum(math.prod(map(trial.size, operand.value.shape)) for operand in probe.operands)

    return elements(variant) - elements(probe) > MOST_ELEMENTS


def _try(
    variant: Probe, probe: Probe, positions: Sequence[int], fixes_ranks: bool = True
) -> tuple[Probe, Shapes] | None:
    if _is_too_large(variant, probe):
        return None
    try:
        result = variant.outcome.result
    except Unrecordable:
        return None
    if _ranks(result) != _ranks(probe.outcome.result):
        if not fixes_ranks:
            return None
        _fix_symbols(probe, variant)
        return probe, _shapes_seen(probe, positions)
    return variant, _shapes_seen(variant, positions)


def _ranks(result: Any) -> list[int | None]:
    return [len(leaf.shape) if type(leaf) is ProbedTensor else None for leaf in leaves(result)]


def _fix_symbols(probe: Probe, variant: Probe) -> None:
    """Specializes the graph to the hinted sizes, since the number or rank of results varies."""
    builder = current_builder()
    if variant.symbols is None or not set(variant.symbols) <= set(builder.graph.body.binds):
        name = probe.op.name
        raise Unrecordable(f"the number or rank of the results of `{name}` depends on data")
    for symbol in variant.symbols:
        builder.require(sizes.equal(symbol.size, symbol.hint))
