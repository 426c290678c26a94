"""The IR builder: writes LLVM modules, functions, control flow and 64-bit integers as text."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from oarlock.schedule.target import Target

WORD = 8


class IRValue(Protocol):
    name: str

    @property
    def type(self) -> str: ...

    def renamed(self, name: str) -> Self:
        """Another value of the same type."""


Carried = TypeVar("Carried", bound=IRValue)


def typed(operand: IRValue | int) -> str:
    return f"i64 {operand:d}" if isinstance(operand, int) else f"{operand.type} {operand.name}"


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.inlined_cost = 0
        self._shared: dict[Hashable, Any] = {}

    def function(self, name: str, parameters: Sequence[str], returns: str = "i64") -> Function:
        self.functions[name] = Function(self, name, parameters, returns)
        return self.functions[name]

    def with_routines(self, *routines: Callable[..., None]) -> Self:
        """Adds a function of words for each `write(function, *words)`. By default it returns 0."""
        for write in routines:
            arity = write.__code__.co_argcount - 1
            function = self.function(f"oarlock_{write.__name__}", ["i64"] * arity)
            write(function, *function.integers())
            function.ret()
        return self

    def fresh_name(self, stem: str) -> str:
        return f"{stem}.{len(self.functions)}"

    def once(self, generate: Callable[..., Any], *description: Hashable) -> Any:
        """Memoizes `generate(self, *description)`, so equal descriptions share their code."""
        key = (generate, description)
        if (generated := self._shared.get(key)) is None:
            generated = self._shared[key] = generate(self, *description)
        return generated

    def table(self, *words: int) -> str:
        """The name of a constant array."""
        return self.once(_table, *words)

    def define_table(self, name: str, *words: int) -> str:
        items = ", ".join(map(typed, words))
        self.declarations[name] = f"@{name} = private constant [{len(words)} x i64] [{items}]"
        return name

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*declared, *map(str, self.functions.values())]) + "\n"


def _table(module: Module, *words: int) -> str:
    return module.define_table(f"table.{len(module.declarations)}", *words)


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[str], returns: str) -> None:
        self.module, self.name, self.returns = module, name, returns
        self.parameters = [f"%a{index}" for index in range(len(parameters))]
        self._signature = ", ".join(map(" ".join, zip(parameters, self.parameters, strict=True)))
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._block = "entry"

    def __str__(self) -> str:
        bits = 8 * self.module.target.vector_bytes
        head = (
            f"define {self.returns} @{self.name}({self._signature}) nounwind"
            f' "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" {{\nentry:'
        )
        return "\n".join([head, *self._stack, *self._lines, "  unreachable", "}"])

    def integers(self) -> list[Int]:
        return [Int(self, name) for name in self.parameters]

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, instruction: str) -> str:
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}")
        return f"%v{self._count}"

    def begin(self, label: str) -> None:
        if self._lines[-1].endswith(":"):  # Nothing came after a return.
            self.do("unreachable")
        self._lines.append(f"{label}:")
        self._block = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, flag: Flag, then: str, otherwise: str) -> None:
        self.do(f"br {typed(flag)}, label %{then}, label %{otherwise}")

    def jump_if(self, flag: Flag, label: str) -> None:
        self.branch(flag, label, after := self.label())
        self.begin(after)

    def switch(self, word: Int, labels: Mapping[int, str], otherwise: str) -> None:
        cases = " ".join(f"{typed(case)}, label %{label}" for case, label in labels.items())
        self.do(f"switch {typed(word)}, label %{otherwise} [{cases}]")

    def ret(self, result: IRValue | int = 0) -> None:
        self.do(f"ret {typed(result)}")
        self.begin(self.label())

    def ret_if(self, flag: Flag | bool, result: Index) -> None:
        with self.when(flag):
            self.ret(result)

    def invoke(self, returns: str, name: str, arguments: Sequence[IRValue | int]) -> str:
        """Calls a function of this module, of LLVM or of the process."""
        if name not in self.module.declarations:
            types = ", ".join("i64" if isinstance(a, int) else a.type for a in arguments)
            self.module.declarations[name] = f"declare {returns} @{name}({types})"
        text = f"call {returns} @{name}({', '.join(map(typed, arguments))})"
        if returns != "void":
            return self.value(text)
        self.do(text)
        return ""

    def call(self, name: str, *arguments: IRValue | int) -> Int:
        """Calls a function of words. Addresses are integers: 64-bit C ABIs pass both alike."""
        return Int(self, self.invoke("i64", name, arguments))

    def call_int(self, name: str, *arguments: IRValue | int) -> Int:
        """Calls a function that returns a C `int`."""
        return Int(self, self.value(f"sext i32 {self.invoke('i32', name, arguments)} to i64"))

    def call_double(self, name: str, *arguments: IRValue | int) -> Int:
        """Calls a function that returns a C `double`, and gives its bits."""
        result = self.invoke("double", name, arguments)
        return Int(self, self.value(f"bitcast double {result} to i64"))

    def static(self, name: str, words: int) -> Int:
        """The address of a global array, which starts as zeros."""
        text = f"@{name} = internal global [{words} x i64] zeroinitializer, align 128"
        self.module.declarations[name] = text
        return self.address_of(name)

    def address_of(self, name: str) -> Int:
        self.module.declarations.setdefault(name, f"@{name} = external global i8")
        return Int(self, self.value(f"ptrtoint ptr @{name} to i64"))

    def alloca(self, words: Index) -> Int:
        """The address of so many words on the stack. A fixed number goes in the entry block."""
        if isinstance(words, Int):
            pointer = self.value(f"alloca i64, {typed(words)}")
            return Int(self, self.value(f"ptrtoint ptr {pointer} to i64"))
        name = f"%s{len(self._stack)}"
        self._stack.append(f"  {name}.p = alloca [{words} x i64]")
        self._stack.append(f"  {name} = ptrtoint ptr {name}.p to i64")
        return Int(self, name)

    def array(self, words: Sequence[Index]) -> Int:
        address = self.alloca(len(words))
        for index, word in enumerate(words):
            address[index] = word
        return address

    def integer(self, number: Index) -> Int:
        return Int(self, f"{number:d}") if isinstance(number, int) else number

    @contextmanager
    def when(self, flag: Flag | bool) -> Iterator[None]:
        then, after = self.label(), self.label()
        self.branch(Flag(self, str(flag).lower()) if isinstance(flag, bool) else flag, then, after)
        self.begin(then)
        yield
        self.jump(after)
        self.begin(after)

    def replace_if(self, flag: Flag, usual: Carried, compute: Callable[[], Carried]) -> Carried:
        before = self._block
        with self.when(flag):
            other = compute()
            inside = self._block
        return usual.renamed(
            self.value(f"phi {usual.type} [{usual.name}, %{before}], [{other.name}, %{inside}]")
        )

    def for_carried(
        self,
        start: Index,
        stop: Index,
        step: int,
        initial: Sequence[Carried],
        body: Callable[[Index, list[Carried]], Sequence[Carried]],
    ) -> list[Carried]:
        """A loop over `range(start, stop, step)` with a phi for each loop-carried value."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return list(body(start, list(initial)) if start < stop else initial)
        before, head, after = self._block, self.label(), self.label()
        self.branch(self.integer(start) < stop, head, after)
        self.begin(head)
        first: list[Any] = [self.integer(start), *initial]
        place = len(self._lines)
        current = [value.renamed(self.value("phi")) for value in first]
        last: list[Any] = list(body(current[0], current[1:]))
        last.insert(0, Int(self, self.value(f"add nsw {typed(current[0])}, {step}")))
        self.branch(last[0] < stop, head, after)
        phis = [
            f"phi {a.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
            for a, b in zip(first, last, strict=True)
        ]
        for offset, (value, phi) in enumerate(zip(current, phis, strict=True)):
            self._lines[place + offset] = f"  {value.name} = {phi}"
        self.begin(after)
        return [a.renamed(self.value(phi)) for a, phi in zip(initial, phis[1:], strict=True)]

    def while_carried(
        self,
        initial: Sequence[Index],
        goes_on: Callable[..., Flag],
        trip: Callable[..., Sequence[Index]],
    ) -> list[Int]:
        """A `while` loop over some integers. Gives their last values."""
        before, head, body, latch, after = (self.label() for _ in range(5))
        self.jump(before)
        self.begin(before)
        self.jump(head)
        self.begin(head)
        current = []
        for i, first in enumerate(map(self.integer, initial)):
            phi = f"phi i64 [{first.name}, %{before}], [%{latch}.{i}, %{latch}]"
            current.append(Int(self, self.value(phi)))
        self.branch(goes_on(*current), body, after)
        self.begin(body)
        following = trip(*current)
        self.jump(latch)
        self.begin(latch)
        for i, value in enumerate(following):
            self.do(f"%{latch}.{i} = add {typed(value)}, 0")
        self.jump(head)
        self.begin(after)
        return current

    def for_range(
        self, start: Index, stop: Index, step: int, body: Callable[[Index], object]
    ) -> None:
        def trip(index: Index, nothing: list[Int]) -> list[Int]:
            body(index)
            return nothing

        self.for_carried(start, stop, step, [], trip)


class Flag:
    type = "i1"

    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name

    def renamed(self, name: str) -> Flag:
        return Flag(self.function, name)

    def __and__(self, other: Flag) -> Flag:
        return self.renamed(self.function.value(f"and i1 {self.name}, {other.name}"))

    def __or__(self, other: Flag) -> Flag:
        return self.renamed(self.function.value(f"or i1 {self.name}, {other.name}"))

    def __invert__(self) -> Flag:
        return self.renamed(self.function.value(f"xor i1 {self.name}, true"))

    def select(self, chosen: Index, other: Index) -> Int:
        text = f"select i1 {self.name}, {typed(chosen)}, {typed(other)}"
        return Int(self.function, self.function.value(text))

    def __bool__(self) -> bool:
        raise TypeError("a flag has no truth until the code runs")


def _comparison(predicate: str) -> Callable[[Int, Index], Flag]:
    return lambda a, b: Flag(a.function, a._combine(f"icmp {predicate}", b).name)


class Int:
    """A 64-bit integer or an address. Indexing reads and writes the words at that address."""

    type = "i64"

    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name

    def renamed(self, name: str) -> Int:
        return Int(self.function, name)

    def _combine(self, instruction: str, other: Index) -> Int:
        right = f"{other:d}" if isinstance(other, int) else other.name
        return self.renamed(self.function.value(f"{instruction} i64 {self.name}, {right}"))

    def __add__(self, other: Index) -> Int:
        return self if other == 0 else self._combine("add", other)

    def __sub__(self, other: Index) -> Int:
        return self if other == 0 else self._combine("sub", other)

    def __rsub__(self, other: int) -> Int:
        return self.function.integer(other) - self

    def __mul__(self, other: Index) -> Int:
        return self if other == 1 else self._combine("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Index) -> Int:
        """Unsigned division, so neither number may be negative."""
        return self if other == 1 else self._combine("udiv", other)

    def __rfloordiv__(self, other: int) -> Int:
        return self.function.integer(other) // self

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else self._combine("urem", other)

    def __rmod__(self, other: int) -> Index:
        return self.function.integer(other) % self

    def __and__(self, other: Index) -> Int:
        return self._combine("and", other)

    def __xor__(self, other: Index) -> Int:
        return self._combine("xor", other)

    def __lshift__(self, other: Index) -> Int:
        return self._combine("shl", other)

    def signed_quotient(self, other: Index) -> Int:
        """Division that rounds towards zero."""
        return self._combine("sdiv", other)

    def count_ones(self) -> Int:
        return self.function.call("llvm.ctpop.i64", self)

    def leading_zeros(self) -> Int:
        return self.function.call("llvm.ctlz.i64", self, Flag(self.function, "false"))

    def trailing_zeros(self) -> Int:
        return self.function.call("llvm.cttz.i64", self, Flag(self.function, "false"))

    __lt__, __le__ = _comparison("slt"), _comparison("sle")
    __gt__, __ge__ = _comparison("sgt"), _comparison("sge")
    equals, differs = _comparison("eq"), _comparison("ne")

    def pointer(self) -> str:
        return self.function.value(f"inttoptr i64 {self.name} to ptr")

    def call(self, *arguments: Index, bits: int = 64) -> Int:
        """Calls the function at this address. A narrower result is signed."""
        f = self.function
        result = f.value(f"call i{bits} {self.pointer()}({', '.join(map(typed, arguments))})")
        return Int(f, result if bits == 64 else f.value(f"sext i{bits} {result} to i64"))

    def read(self, bits: int) -> Int:
        """The narrow, unsigned integer at this address."""
        narrow = self.function.value(f"load i{bits}, ptr {self.pointer()}")
        return self.renamed(self.function.value(f"zext i{bits} {narrow} to i64"))

    def __getitem__(self, index: Index) -> Int:
        return self.renamed(self.function.value(f"load i64, ptr {(self + index * WORD).pointer()}"))

    def __setitem__(self, index: Index, word: Index) -> None:
        self.function.do(f"store {typed(word)}, ptr {(self + index * WORD).pointer()}")

    def __bool__(self) -> bool:
        raise TypeError("an integer has no truth until the code runs")


Index: TypeAlias = Int | int


def _extreme(beats: Callable[[Any, Any], Any]) -> Callable[[Index, Index], Index]:
    def pick(a: Index, b: Index) -> Index:
        wins = beats(a, b)
        return (a if wins else b) if isinstance(wins, bool) else wins.select(a, b)

    return pick


least, greatest = _extreme(operator.lt), _extreme(operator.gt)


def unravel(position: Index, shape: Sequence[Index]) -> list[Index]:
    """The indices of the element at a position in row-major order."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(position % size)
        position = position // size
    return [position, *reversed(indices)][: len(shape)]


def dot(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    total: Index = 0
    for index, stride in zip(indices, strides, strict=True):
        if index != 0 and stride != 0:
            total = total + index * stride
    return total
