"""The paths that are being explored, as the leaves of a tree of open `if` nodes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from oarlock.capture.control.merger import State
from oarlock.capture.polyfills import iterators
from oarlock.capture.state.context import Fork, TailCall
from oarlock.capture.state.speculation import Site
from oarlock.graph import Block, Builder, Condition, Location, Value
from oarlock.ops import primitives as p

serials = itertools.count()
"""Orders the forks, and the entries into loops among them."""

RAISES = "the code raises"

Flag: TypeAlias = Value | bool


@dataclass(eq=False)
class Path:
    """One path through the code: its state, its block and the facts that it knows."""

    state: State
    block: Block
    facts: dict[Hashable, Any]
    parent: Split | None = None
    retry: TailCall | None = None  # The call that forked, still to be made.
    ends_trip: bool = False  # It has come back to the header of a loop.
    is_past_stop: bool = False  # It has already waited where it stands.
    is_parked: bool = False  # It has come to the end of what is being explored.
    guesses: int = 0  # How many candidates for other hints it has used up.

    def order(self) -> tuple[int, ...]:
        frames = self.state.frames
        if not frames:
            return ()
        top = frames[-1]
        ranks = [frame.routine.flow.rank[frame.pc - 1] for frame in frames[:-1]]
        return (*ranks, top.routine.flow.rank[~top.pc if self.ends_trip else top.pc])

    def place(self) -> Hashable:
        """The key by which paths merge. Those with different exceptions pass a handler apart."""
        frames = self.state.frames
        held = (x for frame in frames for x in (*frame.stack, frame.exception))
        errors = [id(x) for x in held if issubclass(type(x), BaseException)]
        return self.ends_trip, *errors, *((frame.activation, frame.pc) for frame in frames)


@dataclass(eq=False)
class Split:
    """An `if` node that is still open, with a child in each arm."""

    flag: Value
    block: Block  # The one that will hold the node.
    facts: dict[Hashable, Any]
    site: Site
    location: Location | None
    parent: Split | None = None
    arms: tuple[Block, Block] = field(default_factory=lambda: (Block(), Block()))
    children: list[Path | Split] = field(default_factory=list)
    serial: int = field(default_factory=lambda: next(serials))
    condition: Condition | None = None  # If it is a test on sizes.

    @property
    def is_of_iterator(self) -> bool:
        """Whether it tests for the end of a range or of rows."""
        return self.site[-1][0].code.co_filename == iterators.__file__

    @property
    def likely(self) -> int | None:
        """The arm that the hints take."""
        return None if self.condition is None else int(not self.condition.evaluate())


Outcome: TypeAlias = tuple[Path, Flag]
"""A path, and whether it is the one taken."""


def ancestors(node: Path | Split) -> list[Split]:
    """The splits above a node, innermost first."""
    chain = []
    while node.parent:
        chain.append(node.parent)
        node = node.parent
    return chain


class Tree:
    def __init__(self, builder: Builder, start: Path) -> None:
        self.builder = builder
        self.root: Path | Split | None = start
        self.paths = [start]
        self.failure = RAISES  # Why no path is left, if none is.
        self._splits: list[Split] = []

    def fork(self, path: Path, split: Split, fork: Fork, call: TailCall) -> None:
        """Forks a path: each arm of the split gets a copy, which knows its answer."""
        self._splits.append(split)
        arms = [
            Path(path.state.copy(), block, {**path.facts, fork.subject: answer}, split, call)
            for block, answer in zip(split.arms, fork.answers, strict=True)
        ]
        split.children += arms
        self._put(path, split)
        self.paths.remove(path)
        self.paths += arms

    def end(self, node: Path | Split, message: str) -> None:
        """Replaces a path by a run-time check: a call that would take it runs eagerly instead."""
        self.paths = [path for path in self.paths if path is not node]
        split = node.parent
        if split is None:
            self.root, self.failure = None, message
            return
        side = split.children.index(node)
        other, arm = split.children[1 - side], split.arms[1 - side]
        with self.builder.inside(split.block):
            self.builder.location = split.location
            p.check(split.flag if side else ~split.flag, message)
        split.block.nodes += arm.nodes
        other.block = split.block
        self._put(split, other)

    def replace(self, old: Path | Split, outcomes: list[Outcome], site: Site) -> None:
        """Goes on from several outcomes in the place of `old`, each under its flag."""
        self.paths = [path for path in self.paths if path is not old and old not in ancestors(path)]
        if not outcomes:
            self.end(old, RAISES)
            return
        block, facts = old.block, old.facts
        slot: Path | Split = old
        for count, (path, flag) in enumerate(outcomes, 1):
            path.facts, path.block = dict(facts), block
            self.paths.append(path)
            if count == len(outcomes):
                self._put(slot, path)
                break
            assert isinstance(flag, Value)
            split = Split(flag, block, facts, site, self.builder.location)
            self._splits.append(split)
            if isinstance(old, Split):
                split.serial = old.serial
            self._put(slot, split)
            path.block, path.parent, block = split.arms[0], split, split.arms[1]
            slot = Path(path.state, block, facts, split)
            split.children = [path, slot]

    def release(self) -> None:
        """Breaks the cycles of parents and children, which would keep the user's objects alive."""
        for split in self._splits:
            split.children.clear()

    def _put(self, old: Path | Split, new: Path | Split) -> None:
        new.parent = old.parent
        if old.parent is None:
            self.root = new
        else:
            old.parent.children[old.parent.children.index(old)] = new
