"""Alias checks: a trace must not change one of two objects that may be the same.

A tensor that leaves a branch or a loop is a new one, *linked* to those that it may be. Objects
from outside are two in this call, and guards see to it that they are in later ones.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.guards import expr
from oarlock.capture.state.context import Context, Restart
from oarlock.capture.state.values import DynamicList, Origin, Storage, SymbolicTensor
from oarlock.graph import sizes
from oarlock.host import tensors as host


def link(ctx: Context, *storages: Storage) -> frozenset[Storage]:
    """The links of something new that may be any of these."""
    ctx.linked.update(storages)
    return frozenset().union(*(storage.aliases for storage in storages))


def identities(ctx: Context, tensor: SymbolicTensor) -> frozenset[SymbolicTensor]:
    """The tensors that in eager may be this very object, itself among them."""
    return ctx.merged_from.get(tensor, frozenset()) | {tensor}


def refuse_shared_memory(ctx: Context, storage: Storage) -> None:
    """Refuses a write that would not reach a linked tensor which is still visible."""
    if not storage.links and storage not in ctx.linked:
        return
    aliases = storage.aliases
    for other in _visible(ctx, aliases):
        if other is not storage and not aliases.isdisjoint(others := _storages(other)):
            _refuse(ctx, aliases | others, "a tensor is written")


def refuse_shared_object(ctx: Context, tensor: SymbolicTensor) -> None:
    """Refuses a change to a tensor's shape or flags if another may be the same object."""
    if tensor not in ctx.merged_from and tensor.storage not in ctx.linked:
        return
    candidates = identities(ctx, tensor)
    for other in _visible(ctx, candidates):
        is_other = type(other) is SymbolicTensor and other is not tensor
        if is_other and not candidates.isdisjoint(identities(ctx, other)):
            _refuse(ctx, tensor.storage.aliases | other.storage.aliases, "a tensor is changed")
        is_listed = type(other) is DynamicList and not other.links.isdisjoint(
            tensor.storage.aliases
        )
        if is_listed and not tensor.views:
            _refuse(ctx, tensor.storage.aliases, "a tensor is changed")


def memory_owner(array: Any) -> Any:
    """The array of which this one is a view, or else itself."""
    base = array
    while (base := getattr(base, "base", None)) is not None:
        array = base if type(base) is np.ndarray else array
    return array


def refuse_copied_arrays(ctx: Context, reached: list[Any]) -> None:
    """Restarts if a per-call view, which is of a copy, outlives the call beside its base."""
    holders = collections.Counter(id(memory_owner(x)) for x in reached if type(x) is np.ndarray)
    if any(holders[id(owner)] > 1 for owner in ctx.varying_views):
        ctx.speculation_log.writes_arrays = True
        raise Restart


def _visible(ctx: Context, suspects: Iterable[Storage | SymbolicTensor]) -> Iterator[Any]:
    """All that the code can reach, and those of the suspects that the caller has."""
    yield from (suspect for suspect in suspects if suspect.origin)
    yield from ctx.heap.reachable([*ctx.frame_roots(), *ctx.heap.roots()])


def _storages(value: Any) -> frozenset[Storage]:
    if type(value) is Storage:
        return value.aliases
    return value.links if type(value) is DynamicList else frozenset()


def _refuse(ctx: Context, storages: frozenset[Storage], deed: str) -> NoReturn:
    reason = f"{deed} that may or may not be another one, depending on the path"
    _keep_apart(ctx, storages, Break("aliased-write", reason, ctx.user_location()))
    raise Unsupported("aliased-write", reason)


def _keep_apart(ctx: Context, storages: frozenset[Storage], cause: Break) -> None:
    """Restarts with breaks at the forks that made these copies, which eager code would write."""
    speculation_log = ctx.speculation_log
    sites = {ctx.link_sites[storage] for storage in storages if storage in ctx.link_sites}
    sites -= speculation_log.unforked.keys() | speculation_log.loop_failures.keys()
    if sites and not ctx.open_loops:
        for site in sites:
            speculation_log.avoid(site, cause)
        raise Restart


def guard_written_inputs(ctx: Context) -> None:
    """Guards that no written input overlaps an input or an array, which would miss the write."""
    if not ctx.written_inputs:
        return
    inputs = [x for _, x in ctx.input_tensors.values()]
    facts = [(_fixed_bytes(x), x.storage in ctx.written_inputs) for x in inputs]
    arrays = [entry for entry in ctx.heap.outside.values() if type(entry.value) is np.ndarray]
    reals = [real for real, _ in ctx.input_tensors.values()]
    if host.overlap(reals, facts, [entry.value for entry in arrays]):
        ctx.speculation_log.inputs_overlap = True
        raise Restart
    codes, constant = ", ".join(x.origin.code for x in inputs if x.origin), ctx.guards.constant
    array_codes = ", ".join(entry.origin.code for entry in arrays)
    test = f"not {constant(host.overlap)}([{codes}], {constant(facts)}, [{array_codes}])"
    ctx.guards.require(test, "no input that is written shares memory with another")


def guard_identities(ctx: Context) -> None:
    """Guards that objects which were written, or told apart, stay distinct in later calls."""
    groups: dict[type, list[Origin]] = collections.defaultdict(list)
    identified = set()
    inputs = [(tensor, tensor.origin) for _, tensor in ctx.input_tensors.values()]
    for value, origin in [*inputs, *((e.value, e.origin) for e in ctx.heap.outside.values())]:
        groups[type(value)] += [origin] if origin else []
        if id(value) in ctx.heap.identified:
            identified.add(type(value))
    for cls in identified:
        codes = tuple(origin.code for origin in groups[cls])
        if len(codes) > 1:
            words = f"no two of the {len(codes)} {cls.__name__} objects are one"
            ctx.guards.require(expr.Distinct(codes), words)


def _fixed_bytes(tensor: SymbolicTensor) -> int | None:
    """The byte count of a contiguous input, if the graph accepts no other."""
    value = tensor.first_value
    count = sizes.product(value.shape)
    if tensor.operand.strides is None and isinstance(count, int):
        return count * value.dtype.itemsize
    return None
