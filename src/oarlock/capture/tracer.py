"""The machine that runs frames on symbolic values."""

from typing import Any

from oarlock.capture import rules  # noqa: F401 - Fills the table.
from oarlock.capture.breaks import Unsupported
from oarlock.capture.control.paths import Stop
from oarlock.capture.interpreter.frames import Frame, Position
from oarlock.capture.interpreter.machine import Machine, Raised
from oarlock.capture.limits import Limits
from oarlock.capture.polyfills.generators import Generator
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.calls import call
from oarlock.capture.state import kinds, objects
from oarlock.capture.state.context import NO_RESULT, Context, Fork, TailCall
from oarlock.capture.state.values import GLOBALS, Choice, SymbolicTensor, Unread, may_be_absent
from oarlock.graph import Condition, sizes
from oarlock.ops import primitives as p


class Tracer(Machine):
    def __init__(self, ctx: Context, frames: list[Frame]) -> None:
        super().__init__(frames)
        self.ctx = ctx
        self.limits = Limits(ctx)
        self.generators: list[tuple[Generator, Any]] = []  # With the call that made each.
        ctx.machine = self
        for frame in frames:
            frame.exception = ctx.inputs.read(frame.exception)
            frame.generator = ctx.inputs.read(frame.generator)
        self._read_stack()

    def _read_stack(self) -> None:
        if self.frames and self.frames[-1].entry is None:
            stack = self.frames[-1].stack
            stack[:] = [self.ctx.inputs.read(value) for value in stack]

    def invoke(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ctx = self.ctx
        self.limits.count_call(self.frames, function, args)
        block = ctx.builder.block
        seen = len(ctx.graph.conditions), len(block.nodes)
        while True:
            try:
                result = call(ctx, function, args, kwargs)
            except (Fork, Unsupported) as cause:
                raise Stop(cause.with_traceback(None), TailCall(function, args, kwargs)) from None
            if type(result) is not TailCall:
                break
            function, args, kwargs = result.function, result.args, result.kwargs
        if ctx.request.sizes_are_free:
            local = [x.attrs["condition"] for x in block.nodes[seen[1] :] if x.op is p.require]
            assumed = ctx.graph.conditions[seen[0] :] + local
            self._refuse_fixed_sizes(assumed, TailCall(function, args, kwargs))
        if result is not NO_RESULT:
            self.frames[-1].stack.append(ctx.narrowed(result) if type(result) is Choice else result)

    def _refuse_fixed_sizes(self, assumed: list[Condition], made: TailCall) -> None:
        for condition in assumed:
            symbols = sizes.symbols_in(condition)
            if not (symbols <= set(self.ctx.graph.body.binds) and condition.evaluate()):
                continue
            if condition.relation == "==" and len(symbols) == 1:
                others = [{s: s.hint * factor} for s in symbols for factor in (2, 3)]
                if not any(map(condition.evaluate, others)):
                    reason = "this line works for only one value of a size that was declared free"
                    raise Stop(Unsupported("varying-value", reason), made)

    def make(self, pending: TailCall) -> None:
        """Makes a call outside of any step."""
        try:
            self.invoke(pending.function, pending.args, pending.kwargs)
        except Raised as raised:
            self.throw(raised.error)

    def pop_frame(self, position: Position | None = None) -> None:
        super().pop_frame(position)
        self._read_stack()

    def load(self, frame: Frame, slot: int) -> None:
        value = frame.locals[slot]
        if type(value) is Unread:
            frame.locals[slot] = self.ctx.inputs.read(value)
        elif type(value) is Choice:
            frame.locals[slot] = self.ctx.narrowed(value)
        elif type(value) is SymbolicTensor and not frame.routine.is_library:
            value.operand.value.name = value.operand.value.name or frame.routine.names[slot]
        super().load(frame, slot)

    def check_bound(self, value: Any) -> bool:
        return value is not ABSENT and not may_be_absent(value)

    def get_field(self, owner: Any, name: str) -> Any:
        return self.ctx.resolve(objects.get_field(self.ctx, owner, _descriptor(owner, name)))

    def set_field(self, owner: Any, name: str, value: Any) -> None:
        objects.set_field(self.ctx, owner, _descriptor(owner, name), value)

    def new_generator(self, frame: Frame) -> Any:
        assert frame.entry is not None
        generator = self.ctx.heap.track(Generator(frame.routine.code))
        self.generators.append((generator, (frame.routine, frame.entry[0])))
        return generator

    def created(self, value: Any) -> Any:
        return self.ctx.heap.track(value)

    def namespace(self, frame: Frame) -> dict[str, Any]:
        self.ctx.heap.adopt(frame.scope.globals, path=GLOBALS)
        return frame.scope.globals


def _descriptor(owner: Any, name: str) -> Any:
    return next(
        kinds.class_dict(c)[name]
        for c in kinds.mro(type(owner))[::-1]
        if name in kinds.class_dict(c)
    )
