"""Tells whether traced code has changed anything that its callers can see."""

from typing import Any

from oarlock.capture.state import layout
from oarlock.capture.state.context import Context
from oarlock.graph import Block
from oarlock.ops.calls import call


class EffectDetector:
    """A snapshot to detect side effects by. The polyfill makes it where the code starts."""

    def __init__(self, ctx: Context, roots: Any = ()) -> None:
        heap, self.block = ctx.heap, ctx.builder.block
        self.start, self.events = len(self.block.nodes), len(ctx.effects.events)
        self.journalled, self.written = set(heap.journalled), len(ctx.effects.written_inputs)
        self.gradients = len(ctx.autograd.gradients)
        reached = heap.reachable([*roots, *ctx.frame_roots(ctx.frames[:-1]), *heap.roots()])
        self.states = [(x, layout.snapshot(x)) for x in reached if heap.is_mutable(x)]

    def has_seen_effects(self, ctx: Context) -> bool:
        new = [x for key, x in ctx.heap.journalled.items() if key not in self.journalled]
        return (
            (len(ctx.effects.events), len(ctx.effects.written_inputs))
            != (self.events, self.written)
            or len(ctx.autograd.gradients) != self.gradients
            or any(x.fields or x.written or x.removed for x in new)
            or any(x.mirror is not None and _ids(x.mirror) != _ids(x.original) for x in new)
            or any(_ids(*before) != _ids(*layout.snapshot(x)) for x, before in self.states)
            or any(x.op is call and not x.outputs for x in Block(nodes=self.nodes()).walk())
        )

    def nodes(self) -> Any:
        return self.block.nodes[self.start :]


def _ids(*containers: Any) -> list[int]:
    parts = ([*x, *x.values()] if type(x) is dict else x or () for x in containers)
    return [id(item) for part in parts for item in part]
