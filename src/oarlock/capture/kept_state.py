"""What a call leaves for the next one. A saved model can keep only the contents of tensors.

To see whether the rest matters, the call is traced again on top of its own effects:

    self.calls += 1
    return x * self.calls  # The second call computes something else, so `save` refuses.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from oarlock.capture.breaks import Break, ConversionError
from oarlock.capture.guards.guard_set import Origin
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import dicts, kinds, layout, numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.values import Storage, SymbolicTensor, Unread
from oarlock.graph import Location, Node, TensorType, Value
from oarlock.host import tensors as host
from oarlock.ops.calls import call, call_of
from oarlock.transforms.value_numbering import ValueNumbering


class _Write(NamedTuple):
    """`table[key]` is the journal's new value for a place that holds `old`."""

    table: Any
    key: Any
    old: Any
    entry: OutsideObject

    @property
    def path(self) -> str:
        if self.table is not self.entry.fields:
            return dicts.item_path(self.entry.origin, self.key)
        name = getattr(self.key, "__name__", self.key)
        return f"{self.entry.origin.path}.{name}".removesuffix(".cell_contents")


class KeptState:
    """Made once the first call has been traced."""

    def __init__(self, ctx: Context, arguments: Any) -> None:
        self.ctx = ctx
        self._containers = set(_container_ids(arguments))  # A saved model takes their tensors.
        self._arguments = ctx.request.free_axes.keys()
        self._names: dict[Value, Hashable] = {}  # For `ValueNumbering`.

    def changes(self) -> dict[int, tuple[Any, Value]]:
        """Each input that is written to or replaced, by its `id`, with its new contents."""
        ctx, replacements = self.ctx, {}

        def note(real: Any, new: SymbolicTensor) -> SymbolicTensor:
            replacements[id(real)] = new
            return new

        self._map_replacements(note)
        changes = {}
        for key, (real, old) in ctx.inputs.tensors.items():
            new = replacements.get(key, old)
            if new is not old or old.storage in ctx.effects.written_inputs:
                changes[key] = real, tensors.operand_of(new).value
        return changes

    def is_changed(self) -> bool:
        """Whether the call has done more than write to tensors."""
        return bool(self._paths()) or any(entry.mirror for entry in self._entries())

    def check(
        self,
        results: list[Value],
        trace_again: Callable[[], list[Value]],
        trace_between: Callable[[], object] | None = None,
    ) -> None:
        """Raises ConversionError if a later call might not compute what the first did.

        `trace_between` traces another method, which may be called between the two.
        """
        if not self.is_changed() and not trace_between:
            return
        paths = self._paths()
        ctx, numbering, changes = self.ctx, ValueNumbering(), self.changes()
        params = {key: tensor.first_value for key, (_, tensor) in ctx.inputs.tensors.items()}
        # New contents matter if they go to the caller, or if something that matters reads them.
        kept: list[int] = []
        while True:
            wanted = numbering.number(ctx.graph, results + [changes[k][1] for k in kept], {})
            sources = numbering.sources(wanted)
            read = [
                k
                for k in changes
                if k in self._arguments or numbering.of_parameter(params[k]) in sources
            ]
            if len(read) == len(kept):
                break
            kept = read
        # A counter may take many calls to pass a threshold, so the third call has any count.
        counters: list[_Write] = []
        # The other method starts one call later.
        for turn in range(-1 if trace_between else 0, 2):
            before, earlier = self._numbers(), list(ctx.graph.body.walk())
            self._renew(params, counters)
            try:
                if trace_between:
                    trace_between()
                    paths = self._paths()
                    self._renew(params, [])
                values, later = trace_again(), self.changes()
            except ConversionError as error:
                raise _refusal(paths, error.cause.location) from error
            values += [later[key][1] for key in kept if key in later]
            got = numbering.number(ctx.graph, values, self._names, _draws_in(earlier))
            if got != wanted:
                apart = numbering.sources(got) ^ sources
                location = numbering.first_location(apart - sources or apart)
                raise _refusal(paths, location or ctx.builder.location)
            now = self._numbers().items()
            counters = [write for at, (write, n) in now if at in before and before[at][1] != n]
            if not counters and turn >= 0:
                return

    def _paths(self) -> list[str]:
        return sorted({write.path for write in self._writes() if not _is_same(write)})

    def _entries(self) -> list[OutsideObject]:
        return [x for key, x in self.ctx.heap.journalled.items() if key not in self._containers]

    def _writes(self) -> Iterator[_Write]:
        for entry in self._entries():
            real = entry.value
            for key in {**(entry.written or {}), **(entry.removed or {})}:
                table = entry.written if key in (entry.written or ()) else {key: ABSENT}
                yield _Write(table, key, dict.get(real, key, ABSENT), entry)
            for field in entry.fields or ():
                is_of_class = type(field) is str
                old = (
                    vars(real).get(field, ABSENT) if is_of_class else layout.get_field(real, field)
                )
                yield _Write(entry.fields, field, old, entry)
            items = entry.mirror
            if type(items) is list and items and type(items[0]) is not Unread:
                for position, old in enumerate(list.copy(real)[: len(items)]):
                    yield _Write(items, position, old, entry)

    def _numbers(self) -> dict[Hashable, tuple[_Write, Any]]:
        return {
            (id(write.table), write.key): (write, write.table[write.key])
            for write in self._writes()
            if numbers.kind_of(write.table[write.key]) and kinds.is_constant(write.table[write.key])
        }

    def _map_replacements(self, change: Callable[[Any, SymbolicTensor], SymbolicTensor]) -> None:
        """Maps each tensor that takes the place of an input, also within a list, tuple or dict."""
        ctx = self.ctx

        def mapped(old: Any, new: Any) -> Any:
            if type(new) is SymbolicTensor and id(old) in ctx.inputs.tensors:
                is_other = new is not ctx.inputs.tensors[id(old)][1]
                return change(old, new) if is_other and id(old) not in self._arguments else new
            if type(old) is not type(new) or (old is new):
                return new
            if isinstance(new, tuple) and len(old) == len(new):
                items = list(map(mapped, old, new))
                is_same = all(a is b for a, b in zip(items, new, strict=True))
                return new if is_same else kinds.assemble(type(new), items)
            if type(new) is list and id(new) not in ctx.heap.outside and len(old) == len(new):
                new[:] = map(mapped, old, new)
            elif type(new) is dict and id(new) not in ctx.heap.outside:
                new.update({key: mapped(old.get(key), item) for key, item in new.items()})
            return new

        for write in list(self._writes()):
            new = write.table[write.key]
            if type(new) is SymbolicTensor and _has_type(write.old, new.operand.value):
                # This method has not read it, and another may.
                ctx.inputs.lift(Origin(ctx.guards.constant(write.old), write.path), write.old)
            write.table[write.key] = mapped(write.old, new)

    def _renew(self, params: dict[int, Value], counters: list[_Write]) -> None:
        """Makes the state that of a new call, whose arguments have the same sizes."""
        ctx = self.ctx
        self._names = {param: (param, "old") for param in self._names}

        def renewed(key: int) -> Any:
            value = ctx.graph.add_input(params[key].type)  # type: ignore[arg-type]
            self._names |= {value: params[key], params[key]: (params[key], "old")}
            return replace(ctx.inputs.tensors[key][1].operand, value=value)

        for key in self._containers & ctx.heap.outside.keys():
            entry = ctx.heap.outside[key]
            entry.written = entry.removed = entry.mirror = entry.original = None
            ctx.heap.journalled.pop(key, None)
        self._map_replacements(
            lambda real, new: tensors.new_tensor(renewed(id(real))) if id(real) in params else new
        )
        for key in params:
            real, old = ctx.inputs.tensors[key]
            if key in self._arguments:
                new = SymbolicTensor(old.cls, Storage(renewed(key), old.origin))
                ctx.inputs.tensors[key], ctx.inputs.real_tensors[new] = (real, new), real
            elif old.storage in ctx.effects.written_inputs:
                old.storage.contents = renewed(key)
        for write in counters:
            dtype = numbers.DTYPES[type(count := write.table[write.key])]
            write.table[write.key] = numbers.late(ctx.graph.add_input(TensorType(dtype, ())), count)
        ctx.inputs.lifted.clear()


def _container_ids(nest: Any) -> Iterator[int]:
    if isinstance(nest, list | tuple | dict):
        yield id(nest)
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _container_ids(item)


def _is_same(write: _Write) -> bool:
    new = write.table[write.key]
    return new is write.old or (kinds.is_constant(new) and kinds.same_atom(new, write.old))


def _has_type(real: Any, value: Value) -> bool:
    if not issubclass(type(real), host.Tensor) or host.graph_dtype(real) is not value.dtype:
        return False
    return tuple(real.shape) == value.shape


def _draws_in(nodes: list[Node]) -> Callable[[Node], bool]:
    """A copy of a node shares its attributes."""
    draws = {id(x.attrs) for x in nodes if x.op is call and call_of(x).op.is_ordered}
    return lambda node: id(node.attrs) in draws


def _refusal(paths: list[str], location: Location | None) -> ConversionError:
    changed = ", ".join(f"`{path}`" for path in paths[:3]) or "a container"
    reason = (
        f"a call changes {changed}, and later calls compute something else for it."
        " A saved model keeps only tensors of fixed shapes from call to call"
    )
    return ConversionError(Break("not-exportable", reason, location))
