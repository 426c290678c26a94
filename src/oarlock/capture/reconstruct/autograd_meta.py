"""Gives a result eager's autograd metadata, where the graph's derivative would give it other.

The derivative knows a leaf only as the value that `leaf` has made. It is still that leaf in eager
after a write under `no_grad`, a branch or a loop.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from oarlock.capture.state.context import Context
from oarlock.graph import Value
from oarlock.host import gradients as host
from oarlock.ops import primitives as p
from oarlock.ops.autograd import leaf
from oarlock.ops.taping import before_writes
from oarlock.transforms.autodiff.activity import propagate_activity
from oarlock.transforms.autodiff.stages import tape_starts
from oarlock.transforms.queries import made_by, phi_sources


class AutogradMeta:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._remade: set[Value] = set()  # Leaves in whose place a new one is handed out.

    def maker(self, value: Value) -> Callable[[Any], Any] | None:
        """A function that puts a taped result on the tape. None if the derivative does that."""
        autograd = self.ctx.autograd
        if not (autograd.gradients or autograd.leaf_sites) or value in autograd.leaf_sites:
            return None
        origins = self._origins(value)
        if leaves := origins & autograd.leaf_sites.keys():
            # A `grad` is kept for the tensor that was made, and not for one that may be it.
            loses_grad = autograd.has_run_backward and before_writes(value) not in leaves
            if loses_grad or not self._active.isdisjoint(origins - leaves):
                self._leave_to_eager(leaves)
            self._remade |= leaves
            return host.as_gradient
        if value in self._freed:
            return host.on_freed_tape
        if value not in self._of_gradients:
            return None
        return host.as_gradient if any(made_by(x, leaf) for x in origins) else host.as_computed

    def note_stopped(self, value: Value) -> None:
        """Notes a leaf handed out with `stop_gradient`, which still gets its earlier uses' grad."""
        self._remade |= self.ctx.autograd.leaf_sites.keys() & {before_writes(value)}

    def refuse_leaves(self, items: Value) -> None:
        """Refuses leaves in a dynamic list, whose items are handed out as rows of one tensor."""
        sites = self.ctx.autograd.leaf_sites
        if sites and (leaves := self._origins(items) & sites.keys()):
            self._leave_to_eager(leaves)

    def check(self, results: list[Value]) -> None:
        """Refuses to remake a leaf that the gradient of another result has to reach."""
        nodes = self.ctx.graph.body.nodes
        if self._remade and not propagate_activity(nodes, set(self._remade)).isdisjoint(results):
            self._leave_to_eager(self._remade)

    def _leave_to_eager(self, leaves: set[Value]) -> None:
        """Restarts to make these leaves at breaks, so each is an input and stays one object."""
        sites = (self.ctx.autograd.leaf_sites[leaf] for leaf in leaves)
        self.ctx.speculation_log.restart("real-leaf", *sites)

    def _origins(self, value: Value) -> set[Value]:
        """The values that define the tensors which `value` may be, or which a list holds."""
        pending, seen, origins = [value], set(), set()
        while pending:
            if (value := before_writes(pending.pop())) in seen:
                continue
            seen.add(value)
            if value.node and value.node.op in (p.list_append, p.list_item):
                pending += value.node.inputs
            elif value in self._handed_from:
                pending += self._handed_from[value]
            else:
                origins.add(value)
        return origins

    @cached_property
    def _handed_from(self) -> dict[Value, list[Value]]:
        return phi_sources(self.ctx.graph.body)

    @cached_property
    def _sources(self) -> set[Value]:
        return tape_starts(self.ctx.graph)

    @cached_property
    def _active(self) -> set[Value]:
        return propagate_activity(self.ctx.graph.body.nodes, set(self._sources))

    @cached_property
    def _freed(self) -> set[Value]:
        """The values that are taped in eager, but whose backward graph has been freed."""
        return propagate_activity(self.ctx.graph.body.nodes, set(self.ctx.autograd.freed_values))

    @cached_property
    def _of_gradients(self) -> set[Value]:
        """The values that are taped only because the `grad` of a leaf is."""
        nodes, gradients = self.ctx.graph.body.nodes, self.ctx.autograd.gradient_values
        return propagate_activity(nodes, set(gradients)) - propagate_activity(
            nodes, self._sources - gradients
        )
