"""Alias checks: a trace must not change one of two objects that may be the same.

A tensor that leaves a branch or a loop is a new one, *linked* to those that it may be. Objects
from outside are two in this call, and guards see to it that they are in later ones.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.state.provenance import ProvenanceTable
from oarlock.capture.state.speculation import Site
from oarlock.capture.state.values import DynamicList, Storage, SymbolicTensor

if TYPE_CHECKING:
    from oarlock.capture.state.context import Context


class Aliases:
    """Which tensors of a trace may be one, or may share memory."""

    def __init__(self, ctx: "Context") -> None:
        self.ctx, log = ctx, ctx.speculation_log
        self.linked: set[Storage] = set()  # Those that something has among its links.
        self.link_sites: dict[Storage, Site] = {}  # The fork or loop that each linked one is from.
        self.merged_from: dict[SymbolicTensor, frozenset[SymbolicTensor]] = {}
        self.provenance = ProvenanceTable(log.has("provenance") or log.has("trip-provenance"))
        self.varying_views: list[Any] = []  # The arrays of which the guards take a view.
        self.open_loops = 0

    def link(self, *storages: Storage) -> frozenset[Storage]:
        """The links of something new that may be any of these."""
        self.linked.update(storages)
        return frozenset().union(*(storage.aliases for storage in storages))

    def identities(self, tensor: SymbolicTensor) -> frozenset[SymbolicTensor]:
        """The tensors that in eager may be this very object, itself among them."""
        return self.merged_from.get(tensor, frozenset()) | {tensor}

    def refuse_shared_memory(self, storage: Storage) -> None:
        """Refuses a write that would not reach a linked tensor which is still visible."""
        if not storage.links and storage not in self.linked:
            return
        aliases = storage.aliases
        for other in self._visible(aliases):
            if other is not storage and not aliases.isdisjoint(others := _storages(other)):
                self._refuse(aliases | others, "a tensor is written")

    def refuse_shared_object(self, tensor: SymbolicTensor) -> None:
        """Refuses a change to a tensor's shape or flags if another may be the same object."""
        if tensor not in self.merged_from and tensor.storage not in self.linked:
            return
        candidates, aliases = self.identities(tensor), tensor.storage.aliases
        for other in self._visible(candidates):
            is_other = type(other) is SymbolicTensor and other is not tensor
            if is_other and not candidates.isdisjoint(self.identities(other)):
                self._refuse(aliases | other.storage.aliases, "a tensor is changed")
            is_listed = type(other) is DynamicList and not other.links.isdisjoint(aliases)
            if is_listed and not tensor.views:
                self._refuse(aliases, "a tensor is changed")

    def refuse_copied_arrays(self, reached: list[Any]) -> None:
        """Restarts if a per-call view, which is of a copy, outlives the call beside its base."""
        holders = collections.Counter(id(memory_owner(x)) for x in reached if type(x) is np.ndarray)
        if any(holders[id(owner)] > 1 for owner in self.varying_views):
            self.ctx.speculation_log.restart("writes-arrays")

    def _visible(self, suspects: Iterable[Storage | SymbolicTensor]) -> Iterator[Any]:
        """All that the code can reach, and those of the suspects that the caller has."""
        yield from (suspect for suspect in suspects if suspect.origin)
        yield from self.ctx.reachable()

    def _refuse(self, storages: frozenset[Storage], deed: str) -> NoReturn:
        reason = f"{deed} that may or may not be another one, depending on the path"
        self._keep_apart(storages, Break("aliased-write", reason, self.ctx.user_location()))
        raise Unsupported("aliased-write", reason)

    def _keep_apart(self, storages: frozenset[Storage], cause: Break) -> None:
        """Restarts with breaks at the forks that made these copies, which eager would write."""
        log = self.ctx.speculation_log
        sites = {self.link_sites[storage] for storage in storages if storage in self.link_sites}
        sites -= {*log.sites("no-fork"), *log.sites("unroll")}
        if sites and not self.open_loops:
            log.restart("no-fork", *sites, reason=cause)


def memory_owner(array: Any) -> Any:
    """The array of which this one is a view, or else itself."""
    base = array
    while (base := getattr(base, "base", None)) is not None:
        array = base if type(base) is np.ndarray else array
    return array


def _storages(value: Any) -> frozenset[Storage]:
    if type(value) is Storage:
        return value.aliases
    return value.links if type(value) is DynamicList else frozenset()
