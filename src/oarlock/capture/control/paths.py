"""Explores the paths through a segment, or through the body of a loop, and merges those that meet.

A fork opens an `if` node with a path in each block. The path that is earliest in the flow graph
always goes next, so paths meet where the source joins them. Merging two closes the node above
them; if that holds paths at other places too, a new node opens on which of them was taken.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from oarlock.capture.breaks import Break, GuessRefused, Unsupported
from oarlock.capture.control.merging import State, merge
from oarlock.capture.control.seam import Seam, Side
from oarlock.capture.interpreter.flow import Loop
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.polyfills import iterators
from oarlock.capture.state.context import Context, Fork, Refused, Restart, Site, Tail
from oarlock.graph import Block, Condition, DType, Location, Value, sizes
from oarlock.ops import primitives as p

_UNROLLED_TRIPS = {True: 128, False: 8}  # By whether it is a `for` loop, which is sure to end.
_MOST_RECURSIONS, _MOST_PATHS, _MOST_FORKS = 6, 160, 20_000
_MOST_GUESSES = 4
_serials = itertools.count()

Flag: TypeAlias = Value | bool


class Stop(Exception):
    """A call could not be traced. `cause` is a `Fork`, or says why it must run for real."""

    def __init__(self, cause: Fork | Unsupported, call: Tail) -> None:
        self.cause, self.call = cause, call


@dataclass(eq=False)
class Path:
    state: State
    block: Block
    facts: dict[Hashable, Any]
    parent: Split | None = None
    retry: Tail | None = None  # The call that forked, still to be made.
    ends_trip: bool = False  # It has come back to the header of a loop.
    is_past_stop: bool = False  # It has already waited where it stands.
    is_parked: bool = False  # It has come to the end of what is being explored.
    guesses: int = 0  # How often it has had hints raised.

    def order(self) -> tuple[int, ...]:
        frames = self.state.frames
        if not frames:
            return ()
        top = frames[-1]
        ranks = [frame.routine.flow.rank[frame.pc - 1] for frame in frames[:-1]]
        return (*ranks, top.routine.flow.rank[~top.pc if self.ends_trip else top.pc])

    def place(self) -> Hashable:
        """Exceptions do not merge, so paths with different ones pass a handler apart."""
        frames = self.state.frames
        held = (x for frame in frames for x in (*frame.stack, frame.exception))
        errors = [id(x) for x in held if issubclass(type(x), BaseException)]
        return self.ends_trip, *errors, *((frame.activation, frame.pc) for frame in frames)


@dataclass(eq=False)
class Split:
    flag: Value
    block: Block  # The one that will hold the node.
    facts: dict[Hashable, Any]
    site: Site
    location: Location | None
    parent: Split | None
    arms: tuple[Block, Block] = field(default_factory=lambda: (Block(), Block()))
    children: list[Path | Split] = field(default_factory=list)
    serial: int = field(default_factory=lambda: next(_serials))
    condition: Condition | None = None  # If it is a test on sizes.

    @property
    def likely(self) -> int | None:
        """The arm that the hints take."""
        return None if self.condition is None else int(not self.condition.evaluate())


Outcome: TypeAlias = tuple[Path, Flag]
"""A path, and whether it is the one taken."""


@dataclass(frozen=True)
class Body:
    """The loop whose body is being explored."""

    loop: Loop
    depth: int
    activation: int
    site: Site

    def holds(self, frames: list[Frame]) -> bool:
        if (
            len(frames) < self.depth
            or (frame := frames[self.depth - 1]).activation != self.activation
        ):
            return False
        return frame.pc - (len(frames) > self.depth) in self.loop.body


def describe(ctx: Context, problem: Unsupported) -> Break:
    if isinstance(problem, Refused):
        return problem.cause
    return Break(problem.name, problem.reason, ctx.user_location())


class Exploration:
    def __init__(
        self,
        ctx: Context,
        start: Path,
        trace_loop: Callable[[Context, Path, Body], list[Outcome]],
        body: Body | None = None,
    ) -> None:
        self.ctx, self.body, self.trace_loop = ctx, body, trace_loop
        self.root: Path | Split | None = start
        self.paths = [start]
        self.splits: list[Split] = []
        self.failure = "the code raises"  # Why no path is left, if none is.
        self.current: Path | None = None if body else start  # Whose state the heap is in.

    def run(self) -> list[Outcome]:
        """Raises Stop if the only path meets a break. No outcome means that every path raises."""
        try:
            return self._explore()
        finally:
            for split in self.splits:  # Parents and children would keep the user's objects alive.
                split.children.clear()

    def _explore(self) -> list[Outcome]:
        while waiting := [path for path in self.paths if not path.is_parked]:
            path = next((path for path in waiting if path.retry), None) or min(
                waiting, key=Path.order
            )
            twins = [] if path.retry else [o for o in waiting if o.place() == path.place()]
            if len(twins) > 1:
                self._gather(twins)
            else:
                self._advance(path)
        if self.root is None:
            return []
        self._suspend()
        return self._close(self.root)

    # Running one path

    def _suspend(self) -> None:
        if self.current and self.ctx.heap.is_forked:
            self.current.state.changes = self.ctx.heap.changes()
            self.current = None

    def activate(self, path: Path) -> None:
        ctx = self.ctx
        if self.current is not path:
            self._suspend()
            ctx.heap.switch(path.state.changes)
        if path is self.root and not self.body:
            ctx.heap.end_forks()
        self.current, ctx.facts, ctx.builder.block = path, path.facts, path.block
        ctx.builder.is_strict = ctx.request.sizes_are_free and path.block is not ctx.graph.body
        ctx.machine.frames = path.state.frames

    def _advance(self, path: Path) -> None:
        self.activate(path)
        machine, frames = self.ctx.machine, path.state.frames
        try:
            if path.retry:
                call, path.retry = path.retry, None
                frame, index = frames[-1], frames[-1].pc - 1
                machine.make(call)
                if self._must_wait(path, frame, index):
                    return
            elif not path.is_past_stop and self._leave_stop(path):
                return
            path.is_past_stop = False
            while True:
                frame, index = frames[-1], frames[-1].pc
                machine.step()
                if frame.pc <= index:
                    machine.limits.count_jump_back(frames, index)
                is_watched = self.ctx.heap.is_forked or self.ctx.lessons.loops or not frames
                if is_watched and self._must_wait(path, frame, index):
                    return
        except Stop as stop:
            if isinstance(stop.cause, Fork):
                self._fork(path, stop.cause, stop.call)
            elif not self.ctx.heap.is_forked:
                raise
            elif isinstance(stop.cause, GuessRefused) and _guess_again(self.ctx, path):
                path.retry = stop.call
            elif _is_doomed(frames[-1], frames[-1].pc - 1) or (
                stop.cause.name == "raises" and _raises_surely(path, stop.cause)
            ):
                self._end(path, stop.cause.reason)
            else:
                self._give_up(path, describe(self.ctx, stop.cause))

    def _must_wait(self, path: Path, last: Frame, index: int) -> bool:
        """Whether the path has come to a stop, after instruction `index` of the frame `last`."""
        machine, frames = self.ctx.machine, path.state.frames
        if machine.error is not None:
            error, machine.error = machine.error, None
            words = [part for part in error.args[:1] if type(part) is str]
            self._end(path, ": ".join([f"the code raises {type(error).__name__}", *words]))
            return True
        path.ends_trip = False
        if self._is_at_end(path):
            path.state.result, path.is_parked = (None if frames else machine.result), True
            return True
        top, flow = frames[-1], frames[-1].routine.flow
        is_doomed = self.ctx.heap.is_forked and _is_doomed(top, top.pc)
        if is_doomed and not any(frame.handler for frame in frames[:-1]):
            self.ctx.builder.location = top.routine.location(top.pc)
            self._end(path, "the code raises")
            return True
        if top.pc not in flow.stops:
            return False
        loop = flow.loops.get(top.pc)
        path.ends_trip = loop is not None and (index if top is last else top.pc - 1) in loop.body
        path.is_parked = self._is_at_end(path)
        return True

    def _is_at_end(self, path: Path) -> bool:
        frames, body = path.state.frames, self.body
        if body is None:
            return not frames
        is_back = path.ends_trip and len(frames) == body.depth and frames[-1].pc == body.loop.header
        return is_back or not body.holds(frames)

    def _leave_stop(self, path: Path) -> bool:
        """Deals with the header of a loop. True if the path has been replaced by others."""
        ctx, frames, top = self.ctx, path.state.frames, path.state.frames[-1]
        ends_trip, path.ends_trip = path.ends_trip, False
        loop = (
            top.routine.flow.loops.get(top.pc) if ctx.heap.is_forked or ctx.lessons.loops else None
        )
        if loop is None:
            return False
        # A loop that was entered before any fork has no record; nor has a resumed generator's.
        is_new = not ends_trip or (loop.yields and top.pc not in top.trips)
        first_serial, trips = (next(_serials), -1) if is_new else top.trips.get(top.pc, (-1, 0))
        top.trips[top.pc] = first_serial, trips + 1
        site, plans = ctx.site(), ctx.lessons.loops
        if (peeled := plans.get(site)) is not None and trips + 1 >= peeled:
            ctx.heap.is_forked = True
            self._suspend()
            outcomes = self.trace_loop(ctx, path, Body(loop, len(frames), top.activation, site))
            self._replace(path, outcomes, site)
            return True
        exits = [split for split in _ancestors(path) if split.serial > first_serial]
        if not exits or peeled is not None:
            return False
        if site not in plans and not loop.yields:
            plans[site] = 0
            raise Restart
        from_iterator = [split for split in exits if _is_of_iterator(split)]
        if from_iterator or len(exits) > _UNROLLED_TRIPS[loop.is_for]:
            reason = "a generator's loop ends on a tensor"
            cause = ctx.lessons.loop_failures.get(site) or Break(
                "varying-value", reason, ctx.user_location()
            )
            ctx.lessons.avoid((from_iterator or exits)[-1].site, cause)
            raise Restart
        return False

    def _give_up(self, node: Path | Split, cause: Break) -> NoReturn:
        """Something under a fork cannot be traced, so next time there is no such fork."""
        lessons = self.ctx.lessons
        if self.body:
            lessons.avoid(self.body.site, cause)
        else:
            outermost = [node, *_ancestors(node)][-1]
            assert isinstance(outermost, Split)
            lessons.avoid(outermost.site, cause)
        raise Restart

    # Changing the tree

    def _put(self, old: Path | Split, new: Path | Split | None) -> None:
        if new is not None:
            new.parent = old.parent
        if old.parent is None:
            self.root = new
        else:
            assert new is not None
            old.parent.children[old.parent.children.index(old)] = new

    def _fork(self, path: Path, fork: Fork, call: Tail) -> None:
        ctx = self.ctx
        ctx.heap.is_forked = True
        split = Split(fork.flag, path.block, path.facts, ctx.site(), ctx.builder.location, None)
        if isinstance(fork.subject, Condition):
            split.condition = fork.subject
        self.splits.append(split)
        self._refuse_excess(path, split)
        self._suspend()
        for block, answer in zip(split.arms, fork.answers, strict=True):
            facts = {**path.facts, fork.subject: answer}
            split.children.append(Path(path.state.copy(), block, facts, split, call))
        self._put(path, split)
        self.paths.remove(path)
        self.paths += split.children  # type: ignore[arg-type]

    def _refuse_excess(self, path: Path, split: Split) -> None:
        """Some programs fork without end, or double their paths at every step."""
        self.ctx.forks += 1
        above = _ancestors(path)
        user = _user_place(split.site)
        repeats = {len(s.site) for s in above if _user_place(s.site) == user}
        if len(repeats) > _MOST_RECURSIONS:
            reason = "a recursion ends on a tensor"
        elif len(self.paths) > _MOST_PATHS or self.ctx.forks > _MOST_FORKS:
            reason = "the code has too many paths that do not meet"
        else:
            return
        self._give_up(path if above else split, Break("paths-disagree", reason, split.location))

    def _end(self, node: Path | Split, message: str) -> None:
        """Nothing goes on from here: if this is ever reached, the call runs eagerly instead."""
        self.paths = [path for path in self.paths if path is not node]
        if self.current is node:
            self.current = None
        split = node.parent
        if split is None:
            self.root, self.failure = None, message
            return
        side = split.children.index(node)
        other, arm = split.children[1 - side], split.arms[1 - side]
        builder = self.ctx.builder
        with builder.inside(split.block):
            builder.location = split.location
            p.check(split.flag if side else ~split.flag, message)
        split.block.nodes += arm.nodes
        other.block = split.block
        self._put(split, other)

    def _gather(self, twins: list[Path]) -> None:
        chains = [_ancestors(path) for path in twins]
        top = next(split for split in chains[0] if all(split in chain for chain in chains))
        self._suspend()
        self._replace(top, self._close(top), top.site, top.serial)

    def _replace(
        self, old: Path | Split, outcomes: list[Outcome], site: Site, serial: int | None = None
    ) -> None:
        """Goes on from several outcomes in the place of `old`, each under its flag."""
        self.paths = [
            path for path in self.paths if path is not old and old not in _ancestors(path)
        ]
        if not outcomes:
            self._end(old, "the code raises")
            return
        block, facts = old.block, old.facts
        slot: Path | Split = old
        for count, (path, flag) in enumerate(outcomes, 1):
            path.facts, path.block = dict(facts), block
            path.is_parked = self._is_at_end(path)
            self.paths.append(path)
            if count == len(outcomes):
                self._put(slot, path)
                break
            assert isinstance(flag, Value)
            split = Split(flag, block, facts, site, self.ctx.builder.location, None)
            self.splits.append(split)
            split.serial = split.serial if serial is None else serial
            self._put(slot, split)
            path.block, path.parent, block = split.arms[0], split, split.arms[1]
            slot = Path(path.state, block, facts, split)
            split.children = [path, slot]

    def _close(self, node: Path | Split) -> list[Outcome]:
        """Ends the `if` nodes below `node`, and gives one path for each place that they lead to."""
        if isinstance(node, Path):
            return [(node, True)]
        ctx = self.ctx
        sides = [
            {path.place(): (path, flag) for path, flag in self._close(child)}
            for child in node.children
        ]
        seam = Seam(ctx, node.site, Side(ctx, node.arms[0]), Side(ctx, node.arms[1]))
        seam.likely, ctx.builder.location = node.likely, node.location
        outcomes: list[Outcome] = []
        for place in sides[0] | sides[1]:
            (a, a_flag), (b, b_flag) = (side.get(place, (None, False)) for side in sides)
            model = a or b
            assert model is not None
            try:
                state, _ = merge(ctx, seam, *(path.state if path else None for path in (a, b)))
            except Unsupported as problem:
                self._give_up(node, Break(problem.name, problem.reason, node.location))
            path = Path(state, node.block, node.facts, None, None, model.ends_trip)
            outcomes.append((path, self._flag(seam, node, a_flag, b_flag)))
        seam.finish()
        for side, arm in enumerate(node.arms):
            arm.results = seam.sources(side)
        with ctx.builder.inside(node.block):
            add_node(ctx, p.branch, [node.flag], seam.outputs, node.arms, seam.shape_symbols)
            seam.bind_carriers()
        return outcomes if len(outcomes) > 1 else [(outcomes[0][0], True)]

    def _flag(self, seam: Seam, split: Split, a: Flag, b: Flag) -> Flag:
        if type(a) is bool and type(b) is bool:
            if a == b:
                return a
            with self.ctx.builder.inside(split.block):
                return split.flag if a else ~split.flag
        pair = [side.emit(as_value, flag) for side, flag in zip(seam.sides, (a, b), strict=True)]
        return seam.value(pair[0], pair[1])


def as_value(flag: Flag) -> Value:
    return p.constant(flag, DType.BOOL) if isinstance(flag, bool) else flag


def add_node(
    ctx: Context, op: Any, inputs: Any, outputs: list[Value], blocks: Any, binds: Any
) -> None:
    """Adds a node whose outputs were made before it."""
    node = ctx.builder.add(op, inputs, [], blocks=blocks, binds=binds)
    node.outputs = outputs
    for value in outputs:
        value.node = node


def _user_place(site: Site) -> Any:
    return next((place for place in reversed(site) if not place[0].is_polyfill), None)


def _ancestors(node: Path | Split) -> list[Split]:
    """Innermost first."""
    chain = []
    while node.parent:
        chain.append(node.parent)
        node = node.parent
    return chain


def _against_hints(path: Path) -> list[Condition]:
    """What holds on this path, and not for the hints."""
    splits = _ancestors(path)
    children: list[Path | Split] = [path, *splits]
    return [
        split.condition if split.likely else split.condition.negated()
        for child, split in zip(children, splits, strict=False)
        if split.condition and split.children.index(child) != split.likely
    ]


def _guess_again(ctx: Context, path: Path) -> bool:
    """Under `if count > 100`, sizes from data are taken to be large enough from now on."""
    for condition in _against_hints(path) if path.guesses < _MOST_GUESSES else ():
        hints = {symbol: symbol.hint for symbol in sizes.symbols_in(condition)}
        guessed = hints.keys() - {*ctx.graph.body.binds, *ctx.symbol_origins}
        for power in range(1, 16):
            larger = {symbol: max(symbol.hint, 1) << power for symbol in guessed}
            if condition.evaluate(hints | larger):
                for symbol, hint in larger.items():
                    symbol.expect(hint)
                path.guesses += 1
                return True
    return False


def _raises_surely(path: Path, cause: Unsupported) -> bool:
    """A kernel may refuse sizes only because they were guessed wrong."""
    is_guess = isinstance(cause, GuessRefused) and not _against_hints(path)
    return not is_guess and not any(map(_is_of_iterator, _ancestors(path)))


def _is_of_iterator(split: Split) -> bool:
    """Whether it tests for the end of a range or of rows, of which the hints may have too few."""
    return split.site[-1][0].code.co_filename == iterators.__file__


def _is_doomed(frame: Frame, index: int) -> bool:
    return index in frame.routine.flow.doomed and not frame.routine.is_polyfill
