"""The interpreter's instruction set, and how a list of steps becomes instructions.

`machine.py` has a handler for each op, which is its definition.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Handler(NamedTuple):
    target: int
    depth: int  # Of the stack, when the handler starts.
    pushes_offset: bool


class Instruction(NamedTuple):
    op: str
    arg: Any
    line: int
    handler: Handler | None


Step = tuple[str, Any]
"""An op and its argument."""


class _Jump(NamedTuple):
    offset: int  # In the bytecode.
    detour: tuple[Step, ...]  # Runs only if the jump is taken.


_END = -1  # The offset of the `return` that is added after the last step.

POP: Step = ("pop", None)
TRUTH: Step = ("truth", None)
EXPLODE: Step = ("explode", None)
GLOBALS: Step = ("globals", None)
RETURN: Step = ("jump", _Jump(_END, ()))


def const(value: Any) -> Step:
    return "const", value


def copy(depth: int) -> Step:
    return "copy", depth


def swap(depth: int) -> Step:
    return "swap", depth


def rotate(depth: int) -> Step:
    return "rotate", depth


def build(make: Callable[[tuple[Any, ...]], Any], count: int) -> Step:
    return "build", (make, count)


def apply(function: Callable[..., Any], count: int) -> Step:
    return "apply", (function, count)


def jump(offset: int) -> Step:
    return "jump", _Jump(offset, ())


def jump_if(sense: bool, offset: int, *detour: Step) -> Step:
    return ("jump_if_true" if sense else "jump_if_false"), _Jump(offset, detour)


class Assembler:
    """Takes steps whose jumps and handlers lead to offsets of the bytecode, and resolves those."""

    def __init__(self) -> None:
        self._rows: list[tuple[Step, int, Handler | None]] = []
        self._starts: dict[int, int] = {}

    def add(self, offset: int, steps: list[Step], line: int, handler: Handler | None) -> None:
        self._starts[offset] = len(self._rows)
        for step in steps:
            self._rows.append((step, line, handler))

    def finish(self, single_return: bool) -> list[Instruction]:
        rows, starts = self._rows, self._starts
        self.add(_END, [("return", None)], rows[-1][1], None)
        handlers = {
            handler: handler and handler._replace(target=starts[handler.target])
            for handler in {handler for _, _, handler in rows}
        }
        instructions = []
        for (op, arg), line, handler in rows:  # Grows by the detours.
            if type(arg) is _Jump:
                if arg.detour:
                    start = len(rows)
                    rows += [(step, line, handler) for step in (*arg.detour, jump(arg.offset))]
                    arg = start
                elif arg.offset == _END and not single_return:
                    op, arg = "return", None
                else:
                    arg = starts[arg.offset]
            instructions.append(Instruction(op, arg, line, handlers[handler]))
        return instructions
