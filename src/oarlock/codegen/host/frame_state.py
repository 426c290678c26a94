"""The state of an entry point while it is generated: sizes, memory and failure sites."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from oarlock.artifact.format import FailureSite, HostCallSite
from oarlock.codegen.host.workspace import Arena, BufferSlots, CheckedArena
from oarlock.graph import Condition, Node, Polynomial, Size, Symbol, is_checked, sizes
from oarlock.llvm.builder import WORD, Flag, Function, Index, Int, greatest, least
from oarlock.rt.buffers import CELL, TOO_LARGE
from oarlock.rt.interface import CONSTANTS, DATA, PLATFORM, Service, Status, tensor_at
from oarlock.schedule.views import Buffer, BufferKind, View

LARGEST_IN_ARENA = 2**26
"""A larger temporary gets its memory only if its step runs."""

_INT64 = range(-(2**63), 2**63)


class FrameState:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.context, self.inputs, self.outputs = function.integers()
        self.failures: list[FailureSite] = []
        self.host_calls: list[HostCallSite] = []
        self.constants: dict[Buffer, int] = {}
        self.arena, self.cells = CheckedArena() if is_checked() else Arena(), BufferSlots()
        # With guard pages the arena is planned, and so checked, but holds nothing.
        self.uses_arena = not function.module.target.is_guarded
        self.status = function.alloca(1)
        self.workspace = function.integer(0)
        self.is_checking_inputs = True
        self._symbols: dict[Symbol, Int] = {}
        self._cells: dict[Buffer, int] = {}
        self._arrays: dict[int, Int] = {}

    def support(self, routine: str, *arguments: Index) -> Int:
        return self.function.call(f"oarlock_{routine}", *arguments)

    def ask(self, service: Service, *arguments: Index) -> Int:
        """Calls a function of the platform table that takes the context."""
        return self.context[PLATFORM][service].call(self.context, *arguments)

    def stack_room(self, words: int) -> Int:
        """So many words on the stack. They are valid until the next ones are asked for."""
        if words not in self._arrays:
            self._arrays[words] = self.function.alloca(words)
        return self._arrays[words]

    def pass_words(self, words: Sequence[Index]) -> Int:
        array = self.stack_room(len(words))
        for index, word in enumerate(words):
            array[index] = word
        return array

    # Failing

    def leave_if(self, flag: Flag | bool, status: Index) -> None:
        function = self.function
        if flag is False:
            return
        with function.when(flag):
            self.status[0] = status
            function.jump("refused" if self.is_checking_inputs else "failed")
            function.begin(function.label())

    def fail_if(self, flag: Flag | bool, message: str, node: Node | None = None) -> None:
        is_fatal = node is not None and node.attrs.get("fatal", False)
        self.failures.append(FailureSite(message, node.location if node else None, is_fatal))
        self.leave_if(flag, len(self.failures))

    def attempt(self, routine: str, *arguments: Index) -> None:
        """Calls a support routine that returns a `Status`."""
        status = self.support(routine, *arguments)
        self.leave_if(status.differs(Status.DONE), status)

    # Sizes

    def size(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        compounds = {"floordiv": self._floor_divide, "min": least, "max": greatest}
        return sizes.fold(size, lambda symbol: self._symbols[symbol][0], compounds)

    def _floor_divide(self, a: Index, b: Index) -> Index:
        if isinstance(b, Int):
            self.fail_if(b.equals(0), "a size is divided by zero")
        return self.support("floor_divide", a, b)

    def bytes(self, storage: Buffer) -> Index:
        known = sizes.product(size for size in storage.shape if isinstance(size, int))
        assert isinstance(known, int)
        total: Index = min(known * storage.dtype.itemsize, TOO_LARGE)
        for size in storage.shape:
            if not isinstance(size, int):
                total = self.support("times", total, self.size(size))
        return total

    def assign(self, symbol: Symbol, value: Index) -> None:
        if symbol not in self._symbols:
            self._symbols[symbol] = self.function.alloca(1)
        self._symbols[symbol][0] = value

    def bind(self, symbols: Iterable[Symbol], pairs: Sequence[tuple[Size | None, Index]]) -> None:
        """Assigns each symbol the actual size that it is last paired with, or else 0."""
        actuals = {size.symbol: actual for size, actual in pairs if isinstance(size, Polynomial)}
        for symbol in symbols:
            self.assign(symbol, actuals.get(symbol, 0))

    def bind_checked(
        self, symbols: Sequence[Symbol], pairs: Sequence[tuple[Size, Int]], node: Node | None
    ) -> None:
        """Like `bind`, but also checks the symbols' ranges, and each size against the actual."""
        self.bind(symbols, pairs)
        for symbol in symbols:
            value = self._symbols[symbol][0]
            if symbol.low > _INT64.start:
                self.fail_if(value < int(symbol.low), "a size is out of range", node)
            if symbol.high < _INT64.stop - 1:
                self.fail_if(value > int(symbol.high), "a size is out of range", node)
        for size, actual in pairs:
            self.fail_if(actual.differs(self.size(size)), "a size is not as declared", node)

    def require(self, condition: Condition, node: Node | None = None) -> None:
        size = self.function.integer(self.size(condition.size))
        broken = {"==": size.differs, "!=": size.equals, ">=": size.__lt__}[condition.relation](0)
        self.fail_if(broken, f"the sizes do not meet {condition}", node)

    # Memory

    def cell(self, storage: Buffer) -> Int:
        if storage not in self._cells:
            self._cells[storage] = self.cells.take(keeps=storage.kind is BufferKind.TEMPORARY)
        return self.workspace - (self._cells[storage] + 1) * CELL

    def ensure_allocated(self, storage: Buffer) -> None:
        """Allocates a storage's memory, unless it has some."""
        if not storage.is_owned or self.arena.offset(storage) is not None or storage in self._cells:
            return
        size = self.bytes(storage)
        if storage.kind is BufferKind.SHARED:
            self.attempt("allocate", self.cell(storage), size)
            return
        if isinstance(size, int) and size <= LARGEST_IN_ARENA:
            self.arena.take(storage, size)
            if self.uses_arena:
                return
        self.attempt("reserve", self.cell(storage), size)

    def clear(self, storage: Buffer) -> None:
        if storage.kind is BufferKind.SHARED:
            self.support("clear", self.cell(storage))

    def forget(self, storage: Buffer) -> None:
        """Frees the arena range and the cell of a cleared storage for reuse."""
        if self.arena.offset(storage) is not None:
            self.arena.release(storage)
        if storage in self._cells:
            self.cells.release(self._cells.pop(storage))

    def address(self, view: View) -> Index:
        """The address of a view's first element. For a counter, that element itself."""
        storage, offset = view.storage, self.size(view.offset)
        if storage.kind is BufferKind.COUNTER:
            return offset
        if storage.kind is BufferKind.INPUT:
            start = tensor_at(self.inputs, storage.origin)[DATA]
        elif storage.kind is BufferKind.CONSTANT:
            start = self.context[CONSTANTS][self.constants.setdefault(storage, len(self.constants))]
        elif (planned := self.arena.offset(storage)) is not None and self.uses_arena:
            start = self.workspace + planned
        else:
            start = self.cell(storage)[1]
        return start + offset * storage.dtype.itemsize

    def scalar(self, view: View) -> Int:
        """The one element of a view of flags or int64."""
        storage, function = view.storage, self.function
        if storage.kind is BufferKind.LITERAL:
            return function.integer(int(storage.origin))
        address = function.integer(self.address(view))
        if storage.kind is BufferKind.COUNTER:
            return address
        return address[0] if storage.dtype.itemsize == WORD else address.read(8)

    def contents(self, view: View) -> tuple[Index, Index]:
        """The two words of a cell that would hold a whole view."""
        if view.storage.kind is not BufferKind.SHARED:
            return 0, self.address(view)
        cell = self.cell(view.storage)
        return cell[0], cell[1]

    def move_or_share(
        self, views: Sequence[View], targets: Sequence[Buffer], spent: Container[Buffer]
    ) -> None:
        """Moves or shares views into the targets' empty cells. `spent` storages end up empty."""
        moved: dict[Buffer, None] = {}
        for view, target in zip(views, targets, strict=True):
            storage, cell = view.storage, self.cell(target)
            cell[0], cell[1] = buffer, _ = self.contents(view)
            if storage.kind is not BufferKind.SHARED:
                continue
            if storage in spent and storage not in moved:
                moved[storage] = None
            else:
                self.support("retain", buffer)
        for storage in moved:
            self.cell(storage)[0] = 0
