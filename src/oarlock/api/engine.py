"""Runs a call as a chain of cached segments, and eagerly wherever there is none."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.api.cache import MOST_RESPECIALIZATIONS, CacheEntry, SegmentCache
from oarlock.api.specs import FunctionSpec, argument_leaves
from oarlock.capture.breaks import Break
from oarlock.capture.interpreter.eager import EagerMachine
from oarlock.capture.interpreter.tracebacks import call_while_handling, drop_own_frames
from oarlock.capture.segments import ENTRY, Miss, Pause, ResumePoint
from oarlock.capture.state.effects import take_log
from oarlock.graph import GraphFailure
from oarlock.host.collectives import FailureWithReceipts, Receipt, replaying_receipts
from oarlock.host.modes import checks_for_nan, is_static_value, refuse_static_mode, rules_out_graphs
from oarlock.ops.primitives import require


class Failed(NamedTuple):
    """What is kept of a graph's failure. The exception itself must not become a `__context__`."""

    receipts: Sequence[Receipt]
    is_fatal: bool  # Eager would kill the process.


class Engine(SegmentCache):
    """The dispatcher of a compiled function. It runs its segments, and the breaks between them."""

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run_from(self._entry, (function, args, kwargs, None, None))

    def run_from(self, entry: CacheEntry, values: tuple[Any, ...]) -> Any:
        while True:
            if rules_out_graphs():
                return self._run_uncompiled(entry, values)
            outcome: Any = None
            compiled = len(self.compilations)
            try:
                for segment in entry.segments:
                    outcome = segment(*values)
                    if type(outcome) is not Miss:
                        break
                else:
                    outcome = self._compile_and_run(entry, values, outcome)
                if type(outcome) is not Pause:
                    return outcome
            except GraphFailure as failure:
                # The graph has changed nothing, so eager can give its own result or its own error.
                take_log()
                if respecialization := self._respecialize(
                    entry, failure, compiled < len(self.compilations)
                ):
                    entry = respecialization
                    continue
                self._note(Break("graph-failed", str(failure), failure.location))
                receipts = failure.receipts if type(failure) is FailureWithReceipts else ()
                outcome = Failed(receipts, failure.error is not None)
            if type(outcome) is Failed:
                with replaying_receipts(outcome.receipts):
                    return self._run_again(entry, values, outcome.is_fatal)
            if outcome.args is not None:
                del values  # What the segment has let go of may now be freed.
                entry, values = self._step(outcome)
                continue
            if entry.point is ENTRY:
                return values[0](*values[1], **values[2])
            machine = self._run_eagerly(entry.point, values, entry.is_given_up)
            if not machine.frames:
                return machine.result
            entry = self._entry_at(ResumePoint(tuple(frame.position for frame in machine.frames)))
            values = tuple(value for frame in machine.frames for value in frame.save())

    def _run_again(self, entry: CacheEntry, values: tuple[Any, ...], is_fatal: bool) -> Any:
        if is_fatal:
            return self._index_checking.run_from(
                self._index_checking._entry_at(entry.point), values
            )
        return self._finish_eagerly(entry, values)

    def _run_uncompiled(self, entry: CacheEntry, values: tuple[Any, ...]) -> Any:
        """Runs the call eagerly, as under static mode or `FLAGS_check_nan_inf`."""
        if entry.point is ENTRY and not any(map(is_static_value, argument_leaves(values[1:3]))):
            refuse_static_mode(f"the compiled `{self.name}`")
        if checks_for_nan():
            self._note(Break("nan-check", "Paddle checks the result of every op", None))
        return self._finish_eagerly(entry, values)

    def _finish_eagerly(self, entry: CacheEntry, values: tuple[Any, ...]) -> Any:
        if entry.point is ENTRY:
            return values[0](*values[1], **values[2])
        return self._run_eagerly(entry.point, values, only_callee=False).result

    def _respecialize(
        self, entry: CacheEntry, failure: GraphFailure, is_new: bool
    ) -> CacheEntry | None:
        if failure.error or type(failure) is FailureWithReceipts:
            return None
        if entry.is_respecialization and is_new:  # The real sizes did not help.
            entry.depth = MOST_RESPECIALIZATIONS
        if entry.respecialization is None and entry.depth < MOST_RESPECIALIZATIONS:
            nodes = (node for c in self.compilations for node in c.program.lowered.body.walk())
            if any(x.location == failure.location and (x.op is require or x.binds) for x in nodes):
                entry.respecialization = CacheEntry(
                    entry.point, history=entry.history, depth=entry.depth + 1
                )
        return entry.respecialization

    @functools.cached_property
    def _index_checking(self) -> Engine:
        return Engine.index_checking(self.spec)

    @classmethod
    def index_checking(cls, spec: FunctionSpec) -> Engine:
        """An engine for where eager would die of an index. It runs such ops singly, checked."""
        engine = cls(spec, "paddle", full_graph=False)
        engine._checks_indices = True
        return engine

    def _step(self, pause: Pause) -> tuple[CacheEntry, tuple[Any, ...]]:
        """Makes the call at a break for real."""
        exit, values, function, args, kwargs = pause
        try:
            for slot in exit.exception_slots:
                if values[slot] is not None:
                    result = call_while_handling(values[slot], exit.caller, function, args, kwargs)
                    break
            else:
                result = exit.caller(function, args, kwargs)
        except BaseException as caught:
            result = drop_own_frames(caught)
            if isinstance(caught, MemoryError):
                self._forget_shortage()
            entry = self._entry_at(ResumePoint(exit.positions, is_raising=True))
            entry.is_given_up |= not exit.has_handler
        else:
            entry = self._after.get(exit) or self._after.setdefault(
                exit, self._entry_at(ResumePoint(exit.positions))
            )
        try:
            return entry, (*values[:-2], result, *values[-2:])
        finally:
            del result

    def _run_eagerly(
        self, point: ResumePoint, values: tuple[Any, ...], only_callee: bool
    ) -> EagerMachine:
        machine = EagerMachine(point.frames(values))
        callers = [i for i, frame in enumerate(machine.frames) if not frame.routine.is_library]
        if point.is_raising:
            machine.unwind(machine.frames[-1].stack.pop())
        machine.run(callers[-1] if only_callee and len(callers) > 1 else 0)
        return machine

    def _compile_and_run(
        self, entry: CacheEntry, values: tuple[Any, ...], miss: Miss | None
    ) -> Any:
        tried = 0
        while not entry.is_given_up:
            with self._lock:  # Another thread may have compiled what this call needs.
                try:
                    if tried == len(entry.segments):
                        with self.observer.compiling():
                            self._compile(entry, values, miss)
                except (RecursionError, MemoryError):  # There may be more room the next time.
                    break
                fresh = entry.segments[: len(entry.segments) - tried]
            tried += len(fresh)
            for segment in fresh:
                outcome = segment(*values)
                if type(outcome) is not Miss:
                    return outcome
                miss = outcome
        return Pause(None)
