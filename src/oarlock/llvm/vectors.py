"""Vectors of elements in generated code, and their way to and from memory."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.graph import DType
from oarlock.llvm.builder import Flag, Function, Index, Int, typed

_FLOATS = {DType.FLOAT32: "float", DType.FLOAT64: "double"}
_TWINS = {DType.FLOAT32: DType.INT32, DType.FLOAT64: DType.INT64}
_TWINS |= {integer: real for real, integer in _TWINS.items()}
_BYTES = {dtype: dtype.itemsize for dtype in DType}
# A dtype that nothing computes with is only ever copied, as an integer of its size.
_ELEMENTS = {dtype: f"i{8 * size}" for dtype, size in _BYTES.items()} | _FLOATS | {DType.BOOL: "i1"}

CLOSE_STRIDES = (2, 3, 4)
"""The strides at which a load takes all the elements between its lanes, and then picks."""


@dataclass(frozen=True)
class Span:
    """One step of a vector loop: it has `width` lanes, and the first `count` hold elements."""

    width: int
    count: Index

    @staticmethod
    def covering(count: int) -> Span:
        return Span(1 << (count - 1).bit_length(), count)

    def mask(self, function: Function) -> Vector:
        if isinstance(self.count, int):
            flags = (int(lane < self.count) for lane in range(self.width))
            return Vector.listing(function, DType.BOOL, flags)
        lanes = Vector.listing(function, DType.INT32, range(self.width))
        return lanes < Vector.of(self.count).cast(DType.INT32)


SINGLE = Span(1, 1)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[[Vector, Vector | float], Vector]:
    return lambda a, b: a._combine(on_floats if a.dtype in _FLOATS else on_integers, b, a.dtype)


def _division(on_floats: str, on_integers: str) -> Callable[[Vector, Vector | float], Vector]:
    def divide(a: Vector, b: Vector | float) -> Vector:
        result = _arithmetic(on_floats, on_integers)(a, b)
        # Unfenced, LLVM 22 takes 0.0 / 0.0 in a lane for zero, and drops a mask on that lane.
        return result.apply("arithmetic.fence") if a.dtype in _FLOATS else result

    return divide


def _comparison(on_floats: str, on_integers: str) -> Callable[[Vector, Vector | float], Vector]:
    def compare(a: Vector, b: Vector | float) -> Vector:
        order = on_integers.replace("s", "u") if a.dtype is DType.BOOL else on_integers
        instruction = f"fcmp {on_floats}" if a.dtype in _FLOATS else f"icmp {order}"
        return a._combine(instruction, b, DType.BOOL)

    return compare


class Vector:
    """An LLVM vector, as `Lanes`. One of a single lane is broadcast to any width."""

    __slots__ = ("dtype", "function", "name", "type", "width")

    def __init__(self, function: Function, dtype: DType, width: int, name: str) -> None:
        self.function, self.dtype, self.width, self.name = function, dtype, width, name
        self.type = self.spell(dtype, width)

    @staticmethod
    def spell(dtype: DType, width: int) -> str:
        return f"<{width} x {_ELEMENTS[dtype]}>"

    @staticmethod
    def literal(function: Function, dtype: DType, number: float, width: int = 1) -> Vector:
        if dtype in _FLOATS:
            exact = float(np.float32(number)) if dtype is DType.FLOAT32 else number
            text = f"0x{struct.pack('>d', exact).hex()}"
        else:
            text = str(int(number))
        return Vector(function, dtype, width, f"splat ({_ELEMENTS[dtype]} {text})")

    @staticmethod
    def listing(function: Function, dtype: DType, integers: Iterable[int]) -> Vector:
        items = [f"{_ELEMENTS[dtype]} {integer}" for integer in integers]
        return Vector(function, dtype, len(items), f"<{', '.join(items)}>")

    @staticmethod
    def of(integer: Int) -> Vector:
        name = integer.function.value(f"insertelement <1 x i64> poison, {typed(integer)}, i32 0")
        return Vector(integer.function, DType.INT64, 1, name)

    def as_int(self) -> Int:
        return Int(self.function, self.function.value(f"extractelement {typed(self)}, i32 0"))

    @property
    def is_literal(self) -> bool:
        return self.name.startswith("splat")

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        element = f"f{8 * _BYTES[self.dtype]}" if self.dtype in _FLOATS else _ELEMENTS[self.dtype]
        return f"v{self.width}{element}"

    def renamed(self, name: str) -> Vector:
        return Vector(self.function, self.dtype, self.width, name)

    def full(self, number: float) -> Vector:
        return Vector.literal(self.function, self.dtype, number)

    def _result(self, instruction: str, dtype: DType) -> Vector:
        return Vector(self.function, dtype, self.width, self.function.value(instruction))

    def shuffle(self, lanes: Iterable[int], other: Vector | None = None) -> Vector:
        """The given lanes of this vector followed by `other`."""
        picks = Vector.listing(self.function, DType.INT32, lanes)
        text = f"shufflevector {typed(self)}, {typed(other or self)}, {typed(picks)}"
        return Vector(self.function, self.dtype, picks.width, self.function.value(text))

    def spread(self, width: int) -> Vector:
        if width == self.width:
            return self
        assert self.width == 1
        if self.is_literal:
            return Vector(self.function, self.dtype, width, self.name)
        return self.shuffle([0] * width)

    def aligned(self, *others: Vector | float, width: int = 1) -> list[Vector]:
        """This vector and the others, all of one width."""
        vectors = [self, *(v if isinstance(v, Vector) else self.full(v) for v in others)]
        width = max(width, *(vector.width for vector in vectors))
        return [vector.spread(width) for vector in vectors]

    def _combine(self, instruction: str, other: Vector | float, result: DType) -> Vector:
        a, b = self.aligned(other)
        return a._result(f"{instruction} {a.type} {a.name}, {b.name}", result)

    __add__, __sub__ = _arithmetic("fadd", "add"), _arithmetic("fsub", "sub")
    __mul__ = _arithmetic("fmul", "mul")
    __truediv__, __mod__ = _division("fdiv", "sdiv"), _division("frem", "srem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    unsigned_shift, unsigned_at_least = _arithmetic("", "lshr"), _comparison("", "uge")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, equals = _comparison("ogt", "sgt"), _comparison("oeq", "eq")

    def __neg__(self) -> Vector:
        if self.dtype in _FLOATS:
            return self._result(f"fneg {typed(self)}", self.dtype)
        return self.full(0) - self

    def __abs__(self) -> Vector:
        return self.apply("fabs") if self.dtype in _FLOATS else (self < 0).select(-self, self)

    def __invert__(self) -> Vector:
        return self ^ -1

    def select(self, chosen: Vector, other: Vector | float) -> Vector:
        a, b = chosen.aligned(other, width=self.width)
        return a._result(f"select {typed(self.spread(a.width))}, {typed(a)}, {typed(b)}", a.dtype)

    def apply(self, function: str, *others: Vector | float) -> Vector:
        operands = self.aligned(*others)
        first = operands[0]
        name = f"llvm.{function}.{first.suffix}"
        return first.renamed(self.function.invoke(first.type, name, operands))

    def fma(self, factor: Vector | float, addend: Vector | float) -> Vector:
        return self.apply("fma", factor, addend)

    def _convert(self, instruction: str, dtype: DType) -> Vector:
        return self._result(
            f"{instruction} {typed(self)} to {self.spell(dtype, self.width)}", dtype
        )

    def reinterpret(self) -> Vector:
        return self._convert("bitcast", _TWINS[self.dtype])

    def cast(self, dtype: DType) -> Vector:
        if dtype is self.dtype:
            return self
        if dtype is DType.BOOL:
            return ~self.equals(0)
        if self.dtype is DType.BOOL:
            return self._convert("uitofp" if dtype in _FLOATS else "zext", dtype)
        grows = _BYTES[dtype] > _BYTES[self.dtype]
        if self.dtype in _FLOATS:
            resize = "fpext" if grows else "fptrunc"
            return self._convert(resize if dtype in _FLOATS else "fptosi", dtype)
        return self._convert("sitofp" if dtype in _FLOATS else "sext" if grows else "trunc", dtype)

    def bits(self) -> Int:
        """The flags as a bit mask: bit `i` is lane `i`."""
        f, width = self.function, self.width
        name = f.value(f"bitcast {typed(self)} to i{width}")
        return Int(f, name if width == 64 else f.value(f"zext i{width} {name} to i64"))

    def any(self) -> Flag:
        name = f"llvm.vector.reduce.or.{self.suffix}"
        return Flag(self.function, self.function.invoke("i1", name, [self]))

    def patch(self, rare: Vector, function: str, *operands: Vector) -> Vector:
        def from_library() -> Vector:
            return rare.select(operands[0].apply(function, *operands[1:]), self)

        return self.function.replace_if(rare.any(), self.spread(rare.width), from_library)

    def fail(self, message: str) -> None:
        assert isinstance(self.function, KernelFunction)
        self.function.fail_where(self, message)

    def horizontal_reduce(self, combine: Callable[[Any, Any], Any]) -> Vector:
        """A horizontal reduction: combines all lanes into one, by halves."""
        vector = self
        while (half := vector.width // 2) > 0:
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector


class KernelFunction(Function):
    """A function that returns 0, or else one more than the index of an entry in `failures`."""

    span = SINGLE
    current_instruction = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.failures: list[tuple[int, str]] = []

    def fail_where(self, flags: Vector, message: str) -> None:
        if (self.current_instruction, message) not in self.failures:
            self.failures.append((self.current_instruction, message))
        if flags.width > 1:
            flags = flags & self.span.mask(self)
        self.ret_if(flags.any(), self.failures.index((self.current_instruction, message)) + 1)


class Pointer:
    """The address of an element. Adding to it counts in elements."""

    type = "ptr"

    def __init__(self, function: Function, dtype: DType, name: str) -> None:
        self.function, self.dtype, self.name = function, dtype, name
        self._stored = DType.INT8 if dtype is DType.BOOL else dtype
        self._align = f"align {min(_BYTES[dtype], 4)}"

    def renamed(self, name: str) -> Pointer:
        return Pointer(self.function, self.dtype, name)

    def __add__(self, offset: Index) -> Pointer:
        return self if offset == 0 else self.renamed(self._offset(offset))

    def _offset(self, offset: Index | Vector) -> str:
        element = _ELEMENTS[self._stored]
        return self.function.value(f"getelementptr {element}, ptr {self.name}, {typed(offset)}")

    def address(self) -> Int:
        return Int(self.function, self.function.value(f"ptrtoint {typed(self)} to i64"))

    def prefetch(self) -> None:
        name = "llvm.prefetch.p0"
        self.function.module.declarations[name] = f"declare void @{name}(ptr, i32, i32, i32)"
        self.function.do(f"call void @{name}({typed(self)}, i32 0, i32 2, i32 1)")

    def load(self, span: Span = SINGLE, stride: Index | Vector = 1) -> Vector:
        """Loads a vector, with 0 in unused lanes. A vector as `stride` has each lane's offset."""
        function, count = self.function, span.count
        if stride == 0:
            span, count = SINGLE, 1
        zeros = Vector.literal(function, self._stored, 0, span.width)
        if isinstance(stride, Vector) or not isinstance(count, int):
            loaded = zeros.renamed(self._masked(("load", "gather"), span, stride, zeros))
        elif stride == 1 or count == 1:
            loaded = zeros.full(0).spread(count)
            text = f"load {loaded.type}, ptr {self.name}, {self._align}"
            loaded = loaded.renamed(function.value(text))
            if count < span.width:
                lanes = (min(lane, count) for lane in range(span.width))
                loaded = loaded.shuffle(lanes, loaded.full(0).spread(count))
        elif isinstance(stride, int) and stride in CLOSE_STRIDES and count == span.width >= 8:
            # The second run ends with the last element, so that neither reads beyond it.
            run = Span(stride * count // 2, stride * count // 2)
            second = run.width - (stride - 1)
            halves = [(self + start).load(run).cast(self._stored) for start in (0, second)]
            places = range(0, stride * count, stride)
            lanes = (at if at < run.width else at + stride - 1 for at in places)
            loaded = halves[0].shuffle(lanes, halves[1])
        else:
            loaded, element = zeros, _ELEMENTS[self._stored]
            for lane in range(count):
                place = (self + lane * stride).name
                one = function.value(f"load {element}, ptr {place}, {self._align}")
                text = f"insertelement {typed(loaded)}, {element} {one}, i32 {lane}"
                loaded = loaded.renamed(function.value(text))
        return loaded.cast(self.dtype)

    def load_bits(self, first: Int, span: Span, stride: Index) -> Vector:
        """Flags from the bits of int32 words. It may read some bytes beyond the last bit."""
        function, width = self.function, span.width
        if stride != 1:
            places = Vector.of(first) + ramp(function, width, stride)
            words = self.load(span, places >> 5)
            return ((words >> (places & 31).cast(DType.INT32)) & 1).cast(DType.BOOL)
        wide, start = f"i{2 * max(width, 32)}", self + first // 32
        bits = function.value(f"load {wide}, ptr {start.name}, {self._align}")
        skipped = (first & 31).name
        if wide != "i64":
            skipped = function.value(f"zext i64 {skipped} to {wide}")
        bits = function.value(f"lshr {wide} {bits}, {skipped}")
        bits = function.value(f"trunc {wide} {bits} to i{width}")
        flags = function.value(f"bitcast i{width} {bits} to {Vector.spell(DType.BOOL, width)}")
        return Vector(function, DType.BOOL, width, flags)

    def store(self, vector: Vector, span: Span = SINGLE, stride: Index = 1) -> None:
        vector, count = vector.cast(self._stored).spread(span.width), span.count
        if not isinstance(count, int):
            self._masked(("store", "scatter"), span, stride, vector)
        elif stride == 1 or count == 1:
            vector = vector if count == span.width else vector.shuffle(range(count))
            self.function.do(f"store {typed(vector)}, ptr {self.name}, {self._align}")
        else:
            for lane in range(count):
                place, one = self + lane * stride, vector.shuffle([lane])
                self.function.do(f"store {typed(one)}, ptr {place.name}, {self._align}")

    def _masked(
        self, verbs: tuple[str, str], span: Span, stride: Index | Vector, vector: Vector
    ) -> str:
        function, width = self.function, span.width
        if stride == 1:
            name, place = f"llvm.masked.{verbs[0]}.{vector.suffix}.p0", ("ptr", self.name)
        else:
            offsets = stride if isinstance(stride, Vector) else ramp(function, width, stride)
            name = f"llvm.masked.{verbs[1]}.{vector.suffix}.v{width}p0"
            place = (f"<{width} x ptr>", self._offset(offsets))
        mask = span.mask(function)
        where = Pointer(function, self.dtype, place[1])
        where.type = place[0]
        if verbs[0] == "load":
            return function.invoke(vector.type, name, [where, mask, vector])
        return function.invoke("void", name, [vector, where, mask])


def ramp(function: Function, width: int, stride: Index) -> Vector:
    """0, stride, 2 * stride and so on."""
    lanes = Vector.listing(function, DType.INT64, range(width))
    return lanes * (stride if isinstance(stride, int) else Vector.of(stride))
