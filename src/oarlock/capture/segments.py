"""Traces one segment: from a resume point to the end of the program, or to the next break."""

import dataclasses
import time
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.control.loops import trace_loop
from oarlock.capture.control.merger import State
from oarlock.capture.control.paths import Exploration, Stop, describe
from oarlock.capture.control.tree import Path
from oarlock.capture.freezing import frozen_weights
from oarlock.capture.guards import compiler
from oarlock.capture.guards.guard_set import VARIABLE, Guards
from oarlock.capture.interpreter.eager import needs_closing
from oarlock.capture.interpreter.frames import Frame, Position, Scope, routine_of
from oarlock.capture.limits import TooLarge
from oarlock.capture.polyfills.opcodes import enter
from oarlock.capture.reconstruct.hooks import hand_over_hooks
from oarlock.capture.reconstruct.objects import Reconstructor
from oarlock.capture.rules.caches import guard_misses
from oarlock.capture.rules.kernels import checked_call
from oarlock.capture.rules.stand_ins import public_type
from oarlock.capture.rules.whole_calls import leave_whole_call
from oarlock.capture.state import lifetimes
from oarlock.capture.state.autograd import BackwardGuards
from oarlock.capture.state.context import Context, TailCall
from oarlock.capture.state.inputs import Request
from oarlock.capture.state.speculation import Restart, SpeculationLog
from oarlock.capture.state.values import Unread
from oarlock.capture.tracer import Tracer
from oarlock.graph import Graph
from oarlock.ops.autograd import gradient
from oarlock.transforms.dead_code import remove_dead_code

_TENSOR_GUARD = "the dtypes, shapes and strides of the tensors"
_MOST_RESTARTS = 400
_T = TypeVar("_T")


class ResumePoint(NamedTuple):
    """A segment's start. If `is_raising`, the top of the stack is an exception to raise."""

    positions: tuple[Position, ...]
    is_raising: bool = False

    def frames(self, values: Sequence[Any]) -> list[Frame]:
        frames, start = [], 0
        for position in self.positions:
            end = start + len(position.live_slots) + position.depth + 2
            frames.append(Frame.restore(position, list(values[start:end])))
            start = end
        return frames


class Miss:
    """A segment's result when a guard fails. Nothing has happened."""

    __slots__ = ("guard",)

    def __init__(self, guard: str) -> None:
        self.guard = guard


class Pause(NamedTuple):
    """A segment's result at a graph break. With no `args`, the segment itself is to run eagerly."""

    exit: Any
    values: tuple[Any, ...] = ()  # Of the frames, with the result of the call to come left out.
    function: Any = None
    args: Any = None
    kwargs: Any = None


@dataclass
class Trace:
    """A traced segment: its graph, its guards and the Python that follows them."""

    graph: Graph
    guards: Guards
    parameters: list[str]
    lines: list[str]  # What follows the guards.
    stop: Break | None  # Why the segment does not reach the end.
    resumes_at: tuple[Position, ...] | None  # After the break; None if the segment runs eagerly.
    frozen: Mapping[int, Callable[[], Any]] = dataclasses.field(default_factory=dict)  # Weakly.
    seconds: float = 0.0

    def link(
        self, run: Callable[..., Any], exit: Any, is_native: bool = False
    ) -> Callable[..., Any]:
        """The segment as a function of the values at its point, given what runs its graph."""
        parameters, guards = self.parameters, self.guards
        used = set(VARIABLE.findall(" ".join(self.lines)))
        wanted = [check.name for check in guards.lines if check.name in used]
        make_checker = compiler.compile_for_vm if is_native else compiler.compile_to_python
        check, why = make_checker(guards, parameters, wanted)
        body = [
            f"checked = check({', '.join(parameters)})",
            "if type(checked) is int: return Miss(why[checked])",
            f"[{', '.join(wanted)}] = checked",
            *self.lines,
        ]
        source = f"def segment({', '.join(parameters)}):\n" + "".join(f"    {x}\n" for x in body)
        env = {"check": check, "why": why, "run": run, "exit": exit, "Miss": Miss, "Pause": Pause}
        namespace: dict[str, Any] = {**guards.namespace, **env}
        exec(compile(source, f"<oarlock segment of {self.graph.name}>", "exec"), namespace)
        return namespace.pop("segment")


ENTRY = ResumePoint((Position(routine_of(enter.__code__), Scope.of(enter), 0, 0),))
"""The start of a call. Its values are a function, its args, its kwargs, and None twice."""


def attempts(request: Request, attempt: Callable[[Context], _T]) -> _T:
    """Runs the attempt, and restarts it for as long as it adds to the speculation log."""
    speculation_log = SpeculationLog()
    while True:
        ctx = Context(request, speculation_log)
        if request.hint_oracle:
            ctx.builder.hint_oracle = request.hint_oracle(ctx.graph, ctx.inputs.real_values)
        try:
            with ctx.builder:
                outcome = attempt(ctx)
            if not ctx.inputs.is_outdated:
                return outcome
        except Restart:
            pass
        finally:
            ctx.release()
        speculation_log.restarts += 1


def trace(point: ResumePoint, values: Sequence[Any], request: Request) -> Trace:
    started = time.perf_counter()
    traced = attempts(request, lambda ctx: Segment(ctx, point, values).compile())
    traced.seconds = time.perf_counter() - started
    return traced


class Ending(NamedTuple):
    """A result; or why there is none, and the call to make for real if the code can go on."""

    result: Any = None
    stop: Break | None = None
    call: TailCall | None = None


class Segment:
    """One attempt at tracing a segment."""

    def __init__(self, ctx: Context, point: ResumePoint, values: Sequence[Any]) -> None:
        self.ctx, self.point = ctx, point
        names = [name for position in point.positions for name in position.value_names()]
        self.parameters = [f"a{index}" for index in range(len(names))]
        paths = [name if names.count(name) == 1 else f"{name}#{i}" for i, name in enumerate(names)]
        unread = [
            Unread(ctx.guards.variable(code, path), value)
            for code, path, value in zip(self.parameters, paths, values, strict=True)
        ]
        guard_misses(ctx)
        frames = point.frames(unread)
        if point is not ENTRY:
            lifetimes.start_segment(ctx, frames)
        self.tracer = Tracer(ctx, frames)

    def explore(self) -> Ending:
        ctx, tracer = self.ctx, self.tracer
        if ctx.speculation_log.restarts > _MOST_RESTARTS:
            return Ending(stop=Break("too-large", "the code has too many forks to sort out", None))
        if self.point.is_raising:
            tracer.unwind(tracer.frames[-1].stack.pop())
        start = Path(State(tracer.frames), ctx.graph.body, {}, is_past_stop=True)
        exploration = Exploration(ctx, start, trace_loop)
        try:
            outcomes = exploration.run() if tracer.frames else []
        except Stop as stop:
            assert isinstance(stop.cause, Unsupported)
            cause = describe(ctx, stop.cause)
            leave_whole_call(ctx, cause)
            return Ending(None, cause, stop.call)
        except TooLarge as limit:
            return Ending(stop=Break("too-large", str(limit), ctx.user_location()))
        if not outcomes:
            return Ending(stop=Break("raises", exploration.failure, ctx.builder.location))
        ((path, _),) = outcomes
        if ctx.heap.is_forked:
            ctx.heap.switch(path.state.changes)
            ctx.heap.end_forks()
        ctx.builder.block = ctx.graph.body
        return Ending(path.state.result)

    def compile(self) -> Trace:
        result, stop, call = self.explore()
        if stop:
            return self._paused(stop, call) if call else self._eager(stop)
        rebuilder = self._rebuilder([result], None)
        return self._finish(rebuilder, rebuilder.name(result), None, None)

    def _paused(self, cause: Break, call: TailCall) -> Trace:
        ctx, frames = self.ctx, self.tracer.frames
        # A library's function that has done no tensor work is better called as a whole.
        whole = None
        for frame in reversed(frames[1:]):
            is_idle = frame.entry and frame.entry[1] == ctx.work and frame.generator is None
            if not (is_idle and frame.routine.is_ignored):
                break
            whole = frame
        if whole and whole.entry and call.function is not checked_call:
            ctx.speculation_log.restart("real-call", (whole.routine, whole.entry[0]), reason=cause)
        lifetimes.keep_at_break(ctx, call)
        values = ctx.frame_roots()
        rebuilder = self._rebuilder([*values, call.function, call.args, call.kwargs], call.args)
        parts = [f"({rebuilder.names(values)})", rebuilder.name(call.function)]
        parts += [f"({rebuilder.names(call.args)})", rebuilder.name(dict(call.kwargs))]
        positions = tuple(frame.position for frame in frames)
        return self._finish(rebuilder, f"Pause(exit, {', '.join(parts)})", cause, positions)

    def _rebuilder(self, roots: list[Any], handed_over: Sequence[Any] | None) -> Reconstructor:
        """The `Reconstructor`. What is `handed_over` (by default all) holds no traced generator."""
        ctx = self.ctx
        hand_over_hooks(ctx, roots)
        rebuilder = Reconstructor(ctx, roots, is_break=handed_over is not None)
        reached = set(map(id, rebuilder.reached))
        for generator, call in self.tracer.generators:
            if id(generator) in (reached if handed_over is None else map(id, handed_over)):
                reason = "a generator is handed to code that is not traced"
            elif id(generator) not in reached and needs_closing(generator._position):
                reason = "a generator is dropped inside a `try` or a `with`"
            else:
                continue
            made = public_type(generator)
            is_one_call = made is types.GeneratorType or ctx.speculation_log.has("real-call", made)
            cause = Break("unsupported-code", reason, call[0].location(0))
            ctx.speculation_log.restart("real-call", call if is_one_call else made, reason=cause)
        return rebuilder

    def _eager(self, cause: Break) -> Trace:
        ctx = self.ctx
        ctx.graph.body.nodes.clear()
        self._settle_gradients(False)
        lines = self._lines([], 0, "Pause(exit)")
        return Trace(ctx.graph, ctx.guards, self.parameters, lines, cause, None)

    def _finish(
        self, rebuilder: Reconstructor, result: str, cause: Break | None, positions: Any
    ) -> Trace:
        ctx = self.ctx
        rebuilder.finish()
        ctx.aliases.refuse_copied_arrays(rebuilder.reached)
        ctx.effects.guard_written_inputs()
        ctx.inputs.guard_identities()
        ctx.views.before_exit(rebuilder.reached_tensors)
        self._settle_gradients(rebuilder.needs_gradient)
        frozen = frozen_weights(ctx)
        ctx.graph.body.results = rebuilder.results
        lines = self._lines(
            rebuilder.lines, len(rebuilder.results), result, rebuilder.has_backward_guards
        )
        return Trace(
            remove_dead_code(ctx.graph, keeps_failures=True),
            ctx.guards,
            self.parameters,
            lines,
            cause,
            positions,
            frozen,
        )

    def _settle_gradients(self, is_needed: bool) -> None:
        ctx = self.ctx
        is_needed = is_needed or any(node.op is gradient for node in ctx.graph.body.walk())
        written = {before.value for before in ctx.effects.written_inputs.values()}
        ctx.graph.inputs = [
            dataclasses.replace(
                x, requires_grad=x.requires_grad and is_needed, is_written=param in written
            )
            for param, x in zip(ctx.graph.body.params, ctx.graph.inputs, strict=True)
        ]

    def _lines(
        self, lines: list[str], count: int, result: str, has_backward_guards: bool = False
    ) -> list[str]:
        ctx, rest = self.ctx, []
        if ctx.graph.body.params or ctx.graph.body.nodes:
            run = "run("
            if has_backward_guards:
                rest.append(f"backward_guards = {ctx.guards.constant(BackwardGuards)}()")
                run = "backward_guards.run(run, "
            rest.append(f"results = {run}{', '.join(ctx.inputs.codes)})")
            rest.append(f"if results is None: return Miss({_TENSOR_GUARD!r})")
        if count:
            rest.append("".join(f"r{index}, " for index in range(count)) + "= results")
        return [*rest, *lines, f"return {result}"]
