"""Explores the paths through a segment, or through the body of a loop, and merges those that meet.

A fork opens an `if` node with a path in each block. The path that is earliest in the flow graph
always goes next, so paths meet where the source joins them. Merging two closes the node above
them; if that holds paths at other places too, a new node opens on which of them was taken.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from oarlock.capture.breaks import Break, GuessRefused, HintBreak, Unsupported
from oarlock.capture.control import arm_sizes
from oarlock.capture.control.branches import MergeFailure, close
from oarlock.capture.control.tree import RAISES, Outcome, Path, Split, Tree, ancestors, serials
from oarlock.capture.interpreter.flow import NaturalLoop
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.limits import LoopRun
from oarlock.capture.state.context import Context, Fork, Refused, TailCall
from oarlock.capture.state.speculation import Site
from oarlock.graph import Condition

_MOST_FOR_TRIPS, _MOST_WHILE_TRIPS = 128, 8  # To unroll. Only a `for` loop is sure to end.
_MOST_RECURSIONS, _MOST_PATHS, _MOST_FORKS = 6, 160, 20_000
MOST_BLIND_TRIPS_IN_ARM = 1_000


class Stop(Exception):
    """A call could not be traced. `cause` is a `Fork`, or says why it must run for real."""

    def __init__(self, cause: Fork | Unsupported, call: TailCall) -> None:
        self.cause, self.call = cause, call


@dataclass(frozen=True)
class Body:
    """The loop whose body is being explored."""

    loop: NaturalLoop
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
    blames_hint = isinstance(problem, GuessRefused) and problem.is_from_data
    return (HintBreak if blames_hint else Break)(problem.name, problem.reason, ctx.user_location())


class Exploration:
    """The worklist of the paths through a segment, or through one loop's body."""

    def __init__(
        self,
        ctx: Context,
        start: Path,
        trace_loop: Callable[[Context, Path, Body], list[Outcome]],
        body: Body | None = None,
    ) -> None:
        self.ctx, self.body, self.trace_loop = ctx, body, trace_loop
        self.has_loops = bool(ctx.speculation_log.sites("graph-loop"))
        self.tree = Tree(ctx.builder, start)
        self.current: Path | None = None if body else start  # Whose state the heap is in.

    def run(self) -> list[Outcome]:
        """Explores all paths; no outcome means all raise. Raises Stop at a break of a lone path."""
        try:
            return self._explore()
        except MergeFailure as problem:
            self._give_up(problem.split, problem.cause)
        finally:
            self.tree.release()

    @property
    def failure(self) -> str:
        return self.tree.failure

    def _explore(self) -> list[Outcome]:
        while waiting := [path for path in self.tree.paths if not path.is_parked]:
            retrying = next((path for path in waiting if path.retry), None)
            path = retrying or min(waiting, key=Path.order)
            twins = [] if retrying else [peer for peer in waiting if peer.place() == path.place()]
            if len(twins) > 1:
                self._gather(twins)
            else:
                self._advance(path)
        if self.tree.root is None:
            return []
        return self._close(self.tree.root)

    def _close(self, node: Path | Split) -> list[Outcome]:
        self._suspend()
        arm_sizes.enter(self.ctx, node)
        return close(self.ctx, node)

    # Running one path

    def _suspend(self) -> None:
        if self.current and self.ctx.heap.is_forked:
            self.current.state.changes = self.ctx.heap.changes()
            self.current = None

    def _activate(self, path: Path) -> None:
        ctx = self.ctx
        if self.current is not path:
            self._suspend()
            ctx.heap.switch(path.state.changes)
        if path is self.tree.root and not self.body:
            ctx.heap.end_forks()
        self.current, ctx.facts, ctx.builder.block = path, path.facts, path.block
        ctx.builder.is_strict = ctx.request.sizes_are_free and path.block is not ctx.graph.body
        arm_sizes.enter(ctx, path)
        ctx.machine.frames = path.state.frames

    def _advance(self, path: Path) -> None:
        self._activate(path)
        machine, frames = self.ctx.machine, path.state.frames
        try:
            if path.retry:
                call, path.retry = path.retry, None
                frame, index = frames[-1], frames[-1].pc - 1
                machine.make(call)
                arm_sizes.forget_waived(path)
                if self._must_wait(path, frame, index):
                    return
            elif not path.is_past_stop and self._leave_stop(path):
                return
            path.is_past_stop = False
            while True:
                frame, index = frames[-1], frames[-1].pc
                machine.step()
                if frame.pc <= index and (run := machine.limits.count_jump_back(frames, index)):
                    self._refuse_endless(path, run)
                is_watched = self.ctx.heap.is_forked or self.has_loops or not frames
                if is_watched and self._must_wait(path, frame, index):
                    return
        except Stop as stop:
            if isinstance(stop.cause, Fork):
                self._fork(path, stop.cause, stop.call)
            elif self.ctx.heap.is_forked:
                self._break_under_fork(path, stop.cause, stop.call)
            else:
                raise

    def _break_under_fork(self, path: Path, cause: Unsupported, call: TailCall) -> None:
        top = path.state.frames[-1]
        is_sure = arm_sizes.raises_surely(self.ctx, path, cause)
        if isinstance(cause, GuessRefused) and arm_sizes.try_others(self.ctx, path):
            path.retry = call
        elif _is_doomed(top, top.pc - 1) or (cause.name == "raises" and is_sure):
            self._end(path, cause.reason)
        else:
            self._give_up(path, describe(self.ctx, cause))

    def _must_wait(self, path: Path, last: Frame, index: int) -> bool:
        """Whether the path has come to a stop, after instruction `index` of the frame `last`."""
        machine, frames = self.ctx.machine, path.state.frames
        if machine.error is not None:
            error, machine.error = machine.error, None
            words = [part for part in error.args[:1] if type(part) is str]
            self._end(path, ": ".join([f"{RAISES} {type(error).__name__}", *words]))
            return True
        path.ends_trip = False
        if self._is_at_end(path):
            path.state.result, path.is_parked = (None if frames else machine.result), True
            return True
        top, flow = frames[-1], frames[-1].routine.flow
        is_doomed = self.ctx.heap.is_forked and _is_doomed(top, top.pc)
        if is_doomed and not any(frame.handler for frame in frames[:-1]):
            self.ctx.builder.location = top.routine.location(top.pc)
            self._end(path, RAISES)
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
        """Handles a loop header. True if the path has been replaced by others."""
        ctx, frames, top = self.ctx, path.state.frames, path.state.frames[-1]
        ends_trip, path.ends_trip = path.ends_trip, False
        loop = top.routine.flow.loops.get(top.pc)
        if loop is None or not (ctx.heap.is_forked or self.has_loops):
            return False
        # A loop that was entered before any fork has no record; nor has a resumed generator's.
        is_new = not ends_trip or (loop.yields and top.pc not in top.trips)
        first_serial, trips = (next(serials), -1) if is_new else top.trips.get(top.pc, (-1, 0))
        top.trips[top.pc] = first_serial, trips + 1
        site, log = ctx.site(), ctx.speculation_log
        if not log.has("graph-loop", site) or log.has("unroll", site):
            if exits := [split for split in ancestors(path) if split.serial > first_serial]:
                self._reconsider_unrolling(loop, site, exits)
            return False
        if log.has("peel", (site, trips + 1)):
            return False
        ctx.heap.is_forked = True
        self._suspend()
        outcomes = self.trace_loop(ctx, path, Body(loop, len(frames), top.activation, site))
        self._replace(path, outcomes, site)
        return True

    def _reconsider_unrolling(self, loop: NaturalLoop, site: Site, exits: list[Split]) -> None:
        """Restarts if unrolling does not suit a loop that paths left on a tensor, at `exits`."""
        log = self.ctx.speculation_log
        if not log.has("graph-loop", site) and not loop.yields:
            log.restart("graph-loop", site)
        from_iterator = [split for split in exits if split.is_of_iterator]
        most_trips = _MOST_FOR_TRIPS if loop.is_for else _MOST_WHILE_TRIPS
        if from_iterator or len(exits) > most_trips:
            reason = "a generator's loop ends on a tensor"
            unrolled = Break("varying-value", reason, self.ctx.user_location())
            cause = log.reason("unroll", site) or unrolled
            log.restart("no-fork", (from_iterator or exits)[-1].site, reason=cause)

    def _refuse_endless(self, path: Path, run: LoopRun) -> None:
        """Gives up on an endless loop in an arm: it may never run, and would use up the limits."""
        if run.trips == MOST_BLIND_TRIPS_IN_ARM and run.trips_left() is None:
            top = path.state.frames[-1]
            first_serial, _ = top.trips.get(top.pc, (-1, 0))
            if any(split.serial < first_serial for split in ancestors(path)):
                reason = f"a loop in an arm has made {run.trips:,} trips, with no end in sight"
                self._give_up(path, Break("too-large", reason, self.ctx.user_location()))

    def _give_up(self, node: Path | Split, cause: Break) -> NoReturn:
        """Restarts without the fork under which something cannot be traced."""
        outermost = self.body or [node, *ancestors(node)][-1]
        assert not isinstance(outermost, Path)
        self.ctx.speculation_log.restart("no-fork", outermost.site, reason=cause)

    # Changing the tree

    def _fork(self, path: Path, fork: Fork, call: TailCall) -> None:
        ctx = self.ctx
        if arm_sizes.waive(ctx, path, fork):
            path.retry = call
            return
        ctx.heap.is_forked = True
        split = Split(fork.flag, path.block, path.facts, ctx.site(), ctx.builder.location)
        if isinstance(fork.subject, Condition):
            split.condition = fork.subject
        self._refuse_excess(path, split)
        self._suspend()
        self.tree.fork(path, split, fork, call)
        if ctx.request.sizes_are_free:
            arm_sizes.choose(ctx, split)
        if arm_sizes.is_required(ctx, split):
            self._end(split.children[1], "the model needs an input that is not empty")

    def _refuse_excess(self, path: Path, split: Split) -> None:
        """Gives up on a program that forks without end, or doubles its paths at every step."""
        self.ctx.machine.limits.forks += 1
        above = ancestors(path)
        user = _user_place(split.site)
        repeats = {len(s.site) for s in above if _user_place(s.site) == user}
        if len(repeats) > _MOST_RECURSIONS:
            reason = "a recursion ends on a tensor"
        elif len(self.tree.paths) > _MOST_PATHS or self.ctx.machine.limits.forks > _MOST_FORKS:
            reason = "the code has too many paths that do not meet"
        else:
            return
        self._give_up(path if above else split, Break("paths-disagree", reason, split.location))

    def _end(self, path: Path | Split, message: str) -> None:
        self.current = None
        self.tree.end(path, message)

    def _gather(self, twins: list[Path]) -> None:
        chains = [ancestors(path) for path in twins]
        top = next(split for split in chains[0] if all(split in chain for chain in chains))
        self._replace(top, self._close(top), top.site)

    def _replace(self, old: Path | Split, outcomes: list[Outcome], site: Site) -> None:
        for path, _ in outcomes:
            path.is_parked = self._is_at_end(path)
        self.tree.replace(old, outcomes, site)


def _user_place(site: Site) -> Any:
    return next((place for place in reversed(site) if not place[0].is_polyfill), None)


def _is_doomed(frame: Frame, index: int) -> bool:
    return index in frame.routine.flow.doomed and not frame.routine.is_polyfill
