"""Python source, built a statement at a time, in which nothing that a file says is ever code."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from oarlock.graph import DType
from oarlock.host import eager

FILE_NAME = "<saved program>"
_VARIABLE = re.compile(r"\bv\d+\b")


class _Statement(NamedTuple):
    depth: int
    targets: tuple[str, ...]  # A statement with none is there for its effect.
    text: str


class Source:
    """A function's source. Variables are numbered, as are the globals that hold its constants."""

    def __init__(self) -> None:
        self._statements: list[_Statement] = []
        self._globals: dict[tuple[type, Any], str] = {}
        self._numbers = itertools.count()
        self._depth = 1

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def literal(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.literal, value))}]"
        if value is None or type(value) in (bool, int):
            return repr(value)
        if type(value) is float and math.isfinite(value):
            return repr(value)
        value = eager.PADDLE_DTYPES[value] if isinstance(value, DType) else value
        return self._globals.setdefault((type(value), value), f"c{len(self._globals)}")

    def call(self, function: Any, *arguments: str) -> str:
        return f"{self.literal(function)}({', '.join(arguments)})"

    def assign(self, targets: list[str], values: list[str]) -> None:
        """Assigns all at once, as a loop needs for what it carries."""
        if targets:
            text = f"{', '.join(targets)} = {', '.join(values)}"
            self._statements.append(_Statement(self._depth, tuple(targets), text))

    def let(self, value: str) -> str:
        name = self.variable()
        self.assign([name], [value])
        return name

    def do(self, text: str) -> None:
        self._statements.append(_Statement(self._depth, (), text))

    @contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.do(header + ":")
        self._depth += 1
        self.do("pass")
        yield
        self._depth -= 1

    def function(self, parameters: list[str]) -> Callable[..., Any]:
        """Compiles the source, without the assignments that nothing reads."""
        lines = ["    " * statement.depth + statement.text for statement in self._needed()]
        text = "\n".join([f"def program({', '.join(parameters)}):", *lines])
        namespace = {name: value for (_, value), name in self._globals.items()}
        exec(compile(text, FILE_NAME, "exec"), namespace)
        return namespace["program"]

    def _needed(self) -> list[_Statement]:
        givers: dict[str, list[int]] = {}
        for position, statement in enumerate(self._statements):
            for target in statement.targets:
                givers.setdefault(target, []).append(position)
        pending = [i for i, statement in enumerate(self._statements) if not statement.targets]
        needed = set(pending)
        while pending:
            for name in _VARIABLE.findall(self._statements[pending.pop()].text):
                fresh = [position for position in givers.pop(name, ()) if position not in needed]
                needed.update(fresh)
                pending += fresh
        return [self._statements[position] for position in sorted(needed)]
