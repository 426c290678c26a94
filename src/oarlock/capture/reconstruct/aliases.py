"""Gives the copies that leave branches and loops eager's memory and identities.

`aliased` finds those of which someone could tell that they are copies. A `AliasRestorer` runs after
the graph, and goes by their provenance.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, TypeAlias

from oarlock.capture.state.context import Context
from oarlock.capture.state.provenance import CONTIGUOUS, ProvenanceStep
from oarlock.capture.state.values import DynamicList, Storage
from oarlock.graph.reachability import reachable
from oarlock.host import tape
from oarlock.host import tensors as host

Holder: TypeAlias = Storage | DynamicList
_Chain: TypeAlias = tuple[tuple[int, ...], ...]
"""A provenance, cut into its steps."""
_MOST_CHAINS = 256


def aliased(ctx: Context, holders: Iterable[Holder]) -> list[Holder]:
    """The copies that may share memory with something visible or be strided, and the originals."""
    sources = {holder: _sources(ctx, holder) for holder in holders}
    counts = collections.Counter(storage for among in sources.values() for storage in among)

    def is_exposed(copy: Holder) -> bool:
        if copy.may_be_strided or (type(copy) is DynamicList and copy.may_repeat):
            return True
        return any(storage.origin or counts[storage] > 1 for storage in sources[copy])

    copies = {holder for holder in sources if holder.links and is_exposed(holder)}
    shared = {storage for copy in copies for storage in sources[copy]}
    return [holder for holder in sources if holder in copies or holder in shared]


def _sources(ctx: Context, holder: Holder) -> set[Storage]:
    """The storages whose memory it may have, after any number of trips."""
    back_edges = ctx.aliases.provenance.back_edges
    starts = holder.aliases if type(holder) is Storage else holder.links
    return reachable(starts, lambda x: [*x.links, *back_edges.get(x, ())] if x.links else ())


class AliasRestorer:
    """Replaces copies by what eager has in their place, given the provenance of each tensor."""

    def __init__(self, steps: Mapping[int, ProvenanceStep]) -> None:
        self.steps = steps
        self.chain = lru_cache(_MOST_CHAINS)(partial(_chain, steps))

    def restore(
        self,
        originals: Sequence[tuple[tuple[int, ...], Any]],
        copies: Sequence[tuple[tuple[int, ...], Any]],
        lists: Sequence[tuple[Sequence[int], Sequence[Any]]],
    ) -> list[Any]:
        """The tensors, and then the lists. A list has its items' provenances in a row."""
        objects, chains, tensors = {}, [], []
        for numbers, tensor in originals:
            objects[self.chain(numbers)] = tensor
        for numbers, tensor in copies:
            chains.append(self.chain(numbers))
            tensors.append(tensor)
        for joined, items in lists:
            chains += _chains(self.steps, joined)
            tensors += items
        views = []
        for i, chain in enumerate(chains):
            if len(chain) == 1:
                tensors[i] = objects.setdefault(chain, tensors[i])
            elif chain:
                views.append((len(chain), i, chain))
        if views:
            remade: dict[_Chain, Any] = {}
            for _, i, chain in sorted(views):  # A base comes before its views.
                if chain not in objects:
                    objects[chain] = self._view(chain, tensors[i], objects, remade)
                tensors[i] = objects[chain]
        if not lists:
            return tensors
        rest = iter(tensors[len(copies) :])
        return [*tensors[: len(copies)], *([*islice(rest, len(items))] for _, items in lists)]

    def _view(
        self, chain: _Chain, copy: Any, objects: dict[_Chain, Any], remade: dict[_Chain, Any]
    ) -> Any:
        """Reconstructs a view. The `objects` are handed out; the bases in `remade` are not."""
        if 0 in copy.shape:
            return copy
        start = len(chain) - 1
        while start and chain[:start] not in objects and chain[:start] not in remade:
            start -= 1
        view: Any = objects.get(chain[:start], remade.get(chain[:start]))
        if view is not None:
            view = view.detach()
        for end in range(start + 1, len(chain) + 1):
            numbers = chain[end - 1]
            step = self.steps[numbers[0]]
            view = remade[chain[:end]] = step.make(view, iter(numbers[1 + step.trips :]))
        if chain[:1] not in objects:  # Only its views say what the allocation holds.
            host.write_back(view, copy)
        base = objects.get(chain[:-1])
        if base is not None and step.is_slice and view.shape == base.shape:
            return base[...]  # A slice of everything shares the state of autograd.
        if base is not None and numbers[0] == CONTIGUOUS and base.is_contiguous():
            return base
        return view if copy.stop_gradient else tape.on_memory_of(view, copy)


def _chains(steps: Mapping[int, ProvenanceStep], numbers: Sequence[int]) -> list[_Chain]:
    chains: list[_Chain] = []
    start = 0
    while start < len(numbers):
        end = start + 1
        if step := steps.get(numbers[start]):
            end += step.trips + step.arguments
            before = () if step.is_allocation or not chains else chains.pop()
            chains.append((*before, tuple(numbers[start:end])))
        start = end
    return chains


def _chain(steps: Mapping[int, ProvenanceStep], numbers: tuple[int, ...]) -> _Chain:
    """One provenance as a chain. It is empty for a tensor that the path has not made."""
    return _chains(steps, numbers)[0] if numbers[0] else ()
