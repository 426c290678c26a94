"""Guard expressions: the common ones, for which the guard VM has opcodes.

An expression prints as the Python that it stands for. Any other guard is given as such text.
"""

import keyword
from dataclasses import dataclass
from typing import TypeAlias


class GuardExpr:
    """A guard expression. A part that is text must bind as tightly as a name does."""


Code: TypeAlias = GuardExpr | str


# Reads


@dataclass(frozen=True)
class Attribute(GuardExpr):
    owner: Code
    name: str

    def __str__(self) -> str:
        name = self.name
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{self.owner}.{name}" if is_plain else f"getattr({self.owner}, {name!r})"


@dataclass(frozen=True)
class Item(GuardExpr):
    owner: Code
    key: str

    def __str__(self) -> str:
        return f"{self.owner}[{self.key}]"


@dataclass(frozen=True)
class CallExpr(GuardExpr):
    function: Code
    arguments: tuple[Code, ...] = ()

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


@dataclass(frozen=True)
class TupleOf(GuardExpr):
    items: Code

    def __str__(self) -> str:
        return f"tuple({self.items})"


# Tests


@dataclass(frozen=True)
class Is(GuardExpr):
    subject: Code
    other: str

    def __str__(self) -> str:
        return f"{self.subject} is {self.other}"


@dataclass(frozen=True)
class HasType(GuardExpr):
    subject: str
    cls: str

    def __str__(self) -> str:
        return f"type({self.subject}) is {self.cls}"


@dataclass(frozen=True)
class Equals(GuardExpr):
    """Equality with a constant. The subject must also be of exactly this builtin class."""

    subject: str
    constant: str
    cls: type

    def __str__(self) -> str:
        is_exact = f"type({self.subject}) is {self.cls.__name__}"
        return f"{is_exact} and {self.subject} == {self.constant}"


@dataclass(frozen=True)
class Alike(GuardExpr):
    """Equality by `compare`, which is skipped for one object, or tuples of the same objects."""

    subject: str
    constant: str
    compare: str

    def __str__(self) -> str:
        subject, constant = self.subject, self.constant
        return f"{subject} is {constant} or {self.compare}({subject}, {constant})"


@dataclass(frozen=True)
class IsFalse(GuardExpr):
    subject: Code

    def __str__(self) -> str:
        return f"not {self.subject}"


@dataclass(frozen=True)
class HasLength(GuardExpr):
    subject: str
    length: int

    def __str__(self) -> str:
        return f"len({self.subject}) == {self.length}"


@dataclass(frozen=True)
class HasKey(GuardExpr):
    table: str
    key: str
    is_there: bool

    def __str__(self) -> str:
        return f"{self.key} {'in' if self.is_there else 'not in'} {self.table}"


@dataclass(frozen=True)
class Distinct(GuardExpr):
    """No two of these are one object."""

    subjects: tuple[str, ...]

    def __str__(self) -> str:
        return f"len(set(map(id, ({', '.join(self.subjects)},)))) == {len(self.subjects)}"


@dataclass(frozen=True)
class Unwritten(GuardExpr):
    """The tensor is the one that a weak reference gives, and has this version."""

    tensor: str
    reference: str
    version: int

    def __str__(self) -> str:
        is_same = f"{self.tensor} is {self.reference}()"
        return f"{is_same} and {self.tensor}.inplace_version == {self.version}"
