"""The steps of a block: fused groups, and actions that the driver takes."""

from __future__ import annotations

from dataclasses import dataclass, field

from oarlock.graph import Block, Node
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import FusedOp, Fuser, Group
from oarlock.schedule.views import Buffer, BufferKind, View


@dataclass(eq=False)
class Action:
    """A step that the entry point runs itself. With no node: a private copy of the one input."""

    node: Node | None
    inputs: list[View]
    outputs: list[Buffer]
    blocks: list[OrderedBlock] = field(default_factory=list)


@dataclass(eq=False)
class OrderedBlock:
    """A block's steps in order. Results and action inputs are whole storages, flags aside."""

    block: Block
    params: list[Buffer]
    steps: list[Group | Action]
    results: list[View]


class StepCollector:
    """Collects the steps of one block, and adds the copies that bring a view into a given form."""

    def __init__(self) -> None:
        self.fuser = Fuser()
        self._steps: list[Group | Action] = []

    def finish(self) -> list[Group | Action]:
        self._steps += self.fuser.finish()
        return self._steps

    def act(self, action: Action) -> None:
        """Appends an action. It is a fusion barrier."""
        self.finish().append(action)

    def copy(self, view: View) -> View:
        result = Buffer(view.storage.dtype, view.shape).whole()
        self.write(view, result)
        return result

    def write(self, source: View, place: View, overwrites: bool = False) -> None:
        if not place.is_empty:
            self.fuser.add(FusedOp(p.detach, None, [source], place), overwrites=overwrites)

    def whole(self, view: View) -> View:
        """The elements as a dense, reference-counted buffer."""
        view = view if view.is_whole else self.copy(view)
        if view.storage.kind is BufferKind.TEMPORARY:
            view.storage.kind = BufferKind.SHARED
        return view

    def private(self, view: View) -> View:
        """The elements in an unshared buffer: the same one, if it has no other use."""
        view = self.whole(view)
        storage = Buffer(view.storage.dtype, view.shape, BufferKind.SHARED)
        self.act(Action(None, [view], [storage]))
        return storage.whole()

    def writable(self, view: View) -> View:
        """The elements in a buffer that the next operation may overwrite."""
        return self.private(view) if view.is_whole and view.storage.is_owned else self.copy(view)

    def in_memory(self, view: View) -> View:
        return view if view.storage.is_in_memory else self.copy(view)
