"""How a call goes on from the break at the end of a segment."""

import dataclasses

from oarlock.capture.interpreter.frames import Position
from oarlock.capture.interpreter.tracebacks import caller_at


class Exit:
    """All that is known of a break before it is reached, so that a call need not work it out."""

    def __init__(self, positions: tuple[Position, ...]) -> None:
        *outer, top = positions
        # The result of the real call will be on the stack.
        self.positions = (*outer, dataclasses.replace(top, depth=top.depth + 1))
        user = next((p for p in reversed(positions) if not p.routine.is_polyfill), top)
        self.caller = caller_at(user.routine, user.scope, user.pc)
        self.has_handler = any(p.routine.instructions[p.pc - 1].handler for p in positions)
        self.exception_slots: list[int] = []  # Where the values say what is being handled.
        end = 0
        for position in positions:
            end += len(position.live_slots) + position.depth + 2
            self.exception_slots.insert(0, end - 2)
