"""The reads and tests that decide whether a trace holds for another call."""

import re
from typing import Any, NamedTuple

from oarlock.capture.guards import expr
from oarlock.capture.guards.expr import Code

_LONGEST_PATH = 300
VARIABLE = re.compile(r"\b[av]\d+\b")
"""The name of a segment's parameter, or of a value that its guards read."""


class Origin(NamedTuple):
    """Where a value from outside is found: in generated `code`, and in words."""

    code: str
    path: str


class Guard(NamedTuple):
    name: str  # What the value of the code is called. Without one, the code is a test.
    code: Code
    description: str
    implied_by: Code = ""  # A read that fails unless the test holds.


class Guards:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.literals: dict[str, Any] = {}  # The constants that need no name, by their text.
        self.lines: list[Guard] = []
        self.paths: dict[str, str] = {}  # Each variable, in the user's words.
        self._constants: dict[int, str] = {}
        self._reads: dict[str, Origin] = {}
        self._tests: set[str] = set()

    def constant(self, value: Any) -> str:
        """An expression for this very object. Text becomes a literal, and never code."""
        is_small = type(value) is int and abs(value) < 2**63
        if value is None or is_small or type(value) in (bool, str):
            self.literals[text := repr(value)] = value
            return text
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def call(self, function: Any, *arguments: Code) -> expr.CallExpr:
        return expr.CallExpr(self.constant(function), arguments)

    def item(self, owner: Code, key: Any) -> expr.Item:
        return expr.Item(owner, self.constant(key))

    def variable(self, name: str, path: str) -> Origin:
        self.paths[name] = path
        return Origin(name, path)

    def read(self, code: Code, path: str, once: bool = True) -> Origin:
        """Names the value of an expression. If that raises, the guards have failed."""
        text = str(code)
        if not once or text not in self._reads:
            if len(path) > _LONGEST_PATH:
                path = f"{path[: _LONGEST_PATH // 3]}...#{len(self.lines)}"
            origin = self._reads[text] = self.variable(f"v{len(self.lines)}", path)
            self.lines.append(Guard(origin.code, code, f"{path} exists"))
        return self._reads[text]

    def attribute(self, owner: Origin, name: str) -> Origin:
        return self.read(expr.Attribute(owner.code, name), f"{owner.path}.{name}")

    def method_result(self, owner: Origin, name: str) -> Origin:
        return self.read(expr.CallExpr(expr.Attribute(owner.code, name)), f"{owner.path}.{name}()")

    def require(self, test: Code, description: str, implied_by: Code = "") -> None:
        if (text := str(test)) not in self._tests:
            self._tests.add(text)
            self.lines.append(Guard("", test, description, implied_by))

    def require_same(self, origin: Origin, first: Origin) -> None:
        """Two origins lead to one object."""
        self.require(expr.Is(origin.code, first.code), f"{origin.path} is {first.path}")

    @property
    def checks(self) -> list[Guard]:
        """The lines that have to run."""
        return [check for check in self.lines if str(check.implied_by) not in self._reads]

    @property
    def tests(self) -> list[str]:
        """What each test says, in words."""
        return [check.description for check in self.lines if not check.name]


def brief(value: Any) -> str:
    """Names a value without running any of the user's code."""
    return spelling(value) or f"the same {type(value).__name__}"


def spelling(value: Any) -> str | None:
    """The literal or the name of a value that has one."""
    if value is None or type(value) in (bool, float, str, bytes) or type(value) is int:
        text = "a large int" if type(value) is int and abs(value) >> 256 else repr(value)
        return text if len(text) <= 40 else text[:37] + "..."
    if issubclass(type(value), type):
        return type.__getattribute__(value, "__name__")
    if re.match(r"builtins|numpy|paddle", str(type(value).__module__)):
        if type(value).__name__.endswith(("function", "method", "module", "descriptor")):
            return str(getattr(value, "__name__", "a callable"))
        if type(value).__name__ in ("dtype", "VarType") or type(value).__name__.endswith("DType"):
            return str(value)
    return None
