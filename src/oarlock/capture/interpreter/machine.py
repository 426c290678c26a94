"""Executes instructions. It never recurses: a call gives a value at once, or a new frame.

So the whole state of a run is a list of frames, which can be copied, saved and resumed.
"""

import operator
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from oarlock.capture.interpreter.frames import Frame, Position
from oarlock.capture.interpreter.tracebacks import traceback_at
from oarlock.capture.polyfills import opcodes
from oarlock.capture.polyfills.markers import ABSENT, DONE, NULL

_DEFAULTS, _KEYWORD_DEFAULTS, _ANNOTATIONS, _CLOSURE = 1, 2, 4, 8
NO_KEYWORDS: dict[str, Any] = {}


class Raised(Exception):
    """The interpreted code raises `error`. Any other exception is the interpreter's own."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Machine:
    """The base interpreter. Subclasses define calls, and where attributes are kept."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.result: Any = None
        self.error: BaseException | None = None  # Set if the last frame ended by raising.

    def invoke(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Pushes the result of the call, or a frame that will return it."""
        raise NotImplementedError

    def get_field(self, owner: Any, name: str) -> Any:
        raise NotImplementedError

    def set_field(self, owner: Any, name: str, value: Any) -> None:
        raise NotImplementedError

    def new_generator(self, frame: Frame) -> Any:
        raise NotImplementedError

    def created(self, value: Any) -> Any:
        return value

    def namespace(self, frame: Frame) -> dict[str, Any]:
        return frame.scope.globals

    def step(self) -> None:
        frame = self.frames[-1]
        op, arg, _, _ = frame.routine.instructions[frame.pc]
        frame.pc += 1
        try:
            _HANDLERS[op](self, frame, arg)
        except Raised as raised:
            self.throw(raised.error)

    def current_exception(self) -> Any:
        return next((f.exception for f in reversed(self.frames) if f.exception is not None), None)

    def throw(self, error: BaseException) -> None:
        """Raises a new exception in the top frame, chained to the one being handled."""
        handled = link = self.current_exception()
        if handled is not None and handled is not error:
            seen = set()
            while link is not None and id(link) not in seen:
                seen.add(id(link))
                if (earlier := self.get_field(link, "__context__")) is error:
                    self.set_field(link, "__context__", None)
                    break
                link = earlier
            self.set_field(error, "__context__", handled)
        self.unwind(error)

    def unwind(self, error: BaseException, is_new: bool = True) -> None:
        while self.frames:
            frame = self.frames[-1]
            if is_new and not frame.routine.is_polyfill:
                rest = self.get_field(error, "__traceback__")
                self.set_field(error, "__traceback__", traceback_at(frame, rest))
            if handler := frame.handler:
                frame.stack[handler.depth :] = [0, error] if handler.pushes_offset else [error]
                frame.pc = handler.target
                return
            self.pop_frame()
            is_new = True
            if frame.generator is not None and frame.routine.is_polyfill:
                self.set_field(frame.generator, "_has_failed", True)
            if frame.routine.code.co_name == "__getattr__" and isinstance(error, AttributeError):
                self._name_attribute(error, frame)
            if frame.generator is not None and isinstance(error, StopIteration):
                cause, error = error, RuntimeError("generator raised StopIteration")
                error.__cause__ = error.__context__ = cause
        self.error = error

    def _name_attribute(self, error: AttributeError, frame: Frame) -> None:
        """Sets the error's `name` and `obj`, as CPython does to suggest a near name later."""
        owner, name = (*frame.locals, None, None)[:2]
        if type(name) is str and self.get_field(error, "name") is None:
            self.set_field(error, "name", name)
            self.set_field(error, "obj", owner)

    def pop_frame(self, position: Position | None = None) -> None:
        """Leaves the top frame. A generator's can be resumed if it is given a position."""
        frame = self.frames.pop()
        if frame.generator is not None:
            self.set_field(frame.generator, "_values", frame.save()[:-1] if position else ())
            self.set_field(frame.generator, "_position", position)
            self.set_field(frame.generator, "gi_running", False)

    def deliver(self, value: Any) -> None:
        if self.frames:
            self.frames[-1].stack.append(value)
        else:
            self.result = value

    def resume(self, generator: Any, value: Any, is_error: bool) -> None:
        """Pushes the frame of a suspended generator, and sends or throws `value` into it."""
        position = self.get_field(generator, "_position")
        frame = Frame.restore(position, (*self.get_field(generator, "_values"), generator))
        self.set_field(generator, "gi_running", True)
        self.set_field(generator, "_values", ())
        self.frames.append(frame)
        op, delegates, _, _ = frame.routine.instructions[frame.pc - 1]
        if is_error and frame.exception is not None and frame.exception is not value:
            self.set_field(value, "__context__", frame.exception)
        if not is_error:
            frame.stack.append(value)
        elif op == "yield" and delegates:
            frame.stack.append(self.created(opcodes.Thrown(value)))
        else:
            self.unwind(value)

    def load(self, frame: Frame, slot: int) -> None:
        value = frame.locals[slot]
        frame.stack.append(value)
        if not self.check_bound(value):
            _check_bound(self, frame, (frame.routine.names[slot], False))

    def check_bound(self, value: Any) -> bool:
        """Whether the value of a variable is surely there."""
        return value is not ABSENT


_HANDLERS: dict[str, Callable[[Machine, Frame, Any], None]] = {}


def _handles(op: str) -> Callable[[Callable[[Machine, Frame, Any], None]], Any]:
    return lambda handler: _HANDLERS.setdefault(op, handler)


def _pop_many(frame: Frame, count: int) -> tuple[Any, ...]:
    start = len(frame.stack) - count
    items = tuple(frame.stack[start:])
    del frame.stack[start:]
    return items


@_handles("const")
def _const(machine: Machine, frame: Frame, value: Any) -> None:
    frame.stack.append(value)


@_handles("pop")
def _pop(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.pop()


@_handles("copy")
def _copy(machine: Machine, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@_handles("swap")
def _swap(machine: Machine, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@_handles("rotate")
def _rotate(machine: Machine, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack.pop(-depth))


@_handles("explode")
def _explode(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.extend(reversed(frame.stack.pop()))


@_handles("build")
def _build(machine: Machine, frame: Frame, arg: tuple[Callable[[Any], Any], int]) -> None:
    make, count = arg
    frame.stack.append(make(_pop_many(frame, count)))


@_handles("load")
def _load(machine: Machine, frame: Frame, slot: int) -> None:
    machine.load(frame, slot)


@_handles("take")
def _take(machine: Machine, frame: Frame, slot: int) -> None:
    frame.stack.append(frame.locals[slot])
    frame.locals[slot] = ABSENT


@_handles("store")
def _store(machine: Machine, frame: Frame, slot: int) -> None:
    frame.locals[slot] = frame.stack.pop()


@_handles("check_bound")
def _check_bound(machine: Machine, frame: Frame, variable: tuple[str, bool]) -> None:
    # Polyfills pass ABSENT around as an ordinary value.
    if not frame.routine.is_polyfill and not machine.check_bound(frame.stack[-1]):
        machine.invoke(opcodes.bound, (frame.stack.pop(), *variable), NO_KEYWORDS)


@_handles("make_cell")
def _make_cell(machine: Machine, frame: Frame, _: None) -> None:
    value = frame.stack.pop()
    frame.stack.append(machine.created(CellType() if value is ABSENT else CellType(value)))


@_handles("globals")
def _globals(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.append(machine.namespace(frame))


@_handles("load_global")
def _load_global(machine: Machine, frame: Frame, name: str) -> None:
    scope = frame.scope
    machine.invoke(opcodes.load_global, (scope.globals, scope.builtins, name), NO_KEYWORDS)


@_handles("apply")
def _apply(machine: Machine, frame: Frame, arg: tuple[Any, int]) -> None:
    function, count = arg
    machine.invoke(function, _pop_many(frame, count), NO_KEYWORDS)


@_handles("call")
def _call(machine: Machine, frame: Frame, arg: tuple[int, tuple[str, ...]]) -> None:
    count, names = arg
    items = _pop_many(frame, count + 2)
    if items[0] is NULL:
        items = items[1:]
    elif items[1] is NULL:
        items = items[:1] + items[2:]
    split = len(items) - len(names)
    kwargs = dict(zip(names, items[split:], strict=True)) if names else NO_KEYWORDS
    machine.invoke(items[0], items[1:split], kwargs)


@_handles("call_spread")
def _call_spread(machine: Machine, frame: Frame, has_keywords: bool) -> None:
    first, second, *arguments = _pop_many(frame, 3 + has_keywords)
    function = second if first is NULL else first
    machine.invoke(opcodes.spread_call, (function, *arguments), NO_KEYWORDS)


@_handles("truth")
def _truth(machine: Machine, frame: Frame, _: None) -> None:
    if type(frame.stack[-1]) is not bool:
        machine.invoke(operator.truth, (frame.stack.pop(),), NO_KEYWORDS)


@_handles("next")
def _next(machine: Machine, frame: Frame, _: None) -> None:
    machine.invoke(next, (frame.stack[-1], DONE), NO_KEYWORDS)


@_handles("jump")
def _jump(machine: Machine, frame: Frame, target: int) -> None:
    frame.pc = target


@_handles("jump_if_true")
def _jump_if_true(machine: Machine, frame: Frame, target: int) -> None:
    if frame.stack.pop():
        frame.pc = target


@_handles("jump_if_false")
def _jump_if_false(machine: Machine, frame: Frame, target: int) -> None:
    if not frame.stack.pop():
        frame.pc = target


@_handles("make_function")
def _make_function(machine: Machine, frame: Frame, flags: int) -> None:
    code = frame.stack.pop()
    closure = frame.stack.pop() if flags & _CLOSURE else None
    function = FunctionType(code, frame.scope.globals, closure=closure)
    if flags & _ANNOTATIONS:
        function.__annotations__ = opcodes.build_dict(*frame.stack.pop())
    if flags & _KEYWORD_DEFAULTS:
        function.__kwdefaults__ = frame.stack.pop()
    if flags & _DEFAULTS:
        function.__defaults__ = frame.stack.pop()
    frame.stack.append(machine.created(function))


@_handles("return")
def _return(machine: Machine, frame: Frame, _: None) -> None:
    value = frame.stack.pop()
    machine.pop_frame()
    if frame.generator is None:
        machine.deliver(value)
    else:
        machine.unwind(StopIteration() if value is None else StopIteration(value))


@_handles("make_generator")
def _make_generator(machine: Machine, frame: Frame, _: None) -> None:
    generator = frame.generator = machine.new_generator(frame)
    machine.pop_frame(frame.position)
    machine.deliver(generator)


@_handles("yield")
def _yield(machine: Machine, frame: Frame, _: bool) -> None:
    value = frame.stack.pop()
    machine.pop_frame(frame.position)
    machine.deliver(value)


@_handles("raise")
def _raise(machine: Machine, frame: Frame, _: None) -> None:
    machine.throw(frame.stack.pop())


@_handles("reraise")
def _reraise(machine: Machine, frame: Frame, _: None) -> None:
    machine.unwind(frame.stack.pop(), is_new=False)


@_handles("raise_current")
def _raise_current(machine: Machine, frame: Frame, _: None) -> None:
    if (error := machine.current_exception()) is None:
        raise Raised(RuntimeError("No active exception to reraise"))
    machine.unwind(error, is_new=False)


@_handles("enter_handler")
def _enter_handler(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.insert(-1, frame.exception)
    frame.exception = frame.stack[-1]


@_handles("set_exception")
def _set_exception(machine: Machine, frame: Frame, _: None) -> None:
    frame.exception = frame.stack.pop()


@_handles("note_match")
def _note_match(machine: Machine, frame: Frame, _: None) -> None:
    if frame.stack[-1] is not None:
        frame.exception = frame.stack[-1]
