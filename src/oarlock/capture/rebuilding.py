"""Writes the Python that runs after the graph: it makes real objects and applies the journal."""

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from oarlock.capture.interpreter.eager import LiveGenerator
from oarlock.capture.polyfills import protocols, views
from oarlock.capture.polyfills.builtins import Range
from oarlock.capture.polyfills.generators import Generator
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.output import take_log
from oarlock.capture.state import gradients, kinds, layout, numbers, tensors
from oarlock.capture.state.context import UNCHANGED, Context, Restart
from oarlock.capture.state.heap import Outside
from oarlock.capture.state.values import (
    Choice,
    Spread,
    Storage,
    SymbolicTensor,
    TensorName,
    Unread,
    Varying,
)
from oarlock.graph import Polynomial, TensorType, Value
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.host.gradients import bump_version, leave, refusing_hooks
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves, map_nest
from oarlock.ops.operands import Operand, Scalar, View
from oarlock.ops.recording import off_tape
from oarlock.transforms.differentiate.ages import Ages
from oarlock.transforms.differentiate.relations import has_used_items, possible_twins


class Rebuilder:
    """`name(value)` is an expression for a value's real twin, valid once `lines` have run."""

    def __init__(self, ctx: Context, roots: Iterable[Any]) -> None:
        self.ctx, self.constant = ctx, ctx.guards.constant
        self.lines: list[str] = []
        self.results: list[Value] = []  # Of the graph, as `r0`, `r1`, ...
        self.needs_gradient = False
        self.has_vigil = False  # The lines use `vigil`, under which the graph is to run.
        self._names: dict[int, tuple[str, Any]] = {}
        self._unfilled: collections.deque[tuple[str, Any]] = collections.deque()
        self.reached = list(ctx.heap.reachable([*roots, *ctx.heap.roots(), *ctx.events]))
        self._users = collections.Counter(
            x.storage for x in self.reached if type(x) is SymbolicTensor
        )
        self._spent = gradients.Spent(ctx) if ctx.gradients else None
        self._reached_tensors = {x for x in self.reached if type(x) is SymbolicTensor}
        self.lines += [
            f"{x.origin.code}.stop_gradient = False" for x in ctx.started_inputs if x.origin
        ]
        for storage, before in ctx.written_inputs.items():
            if storage.origin and storage.contents is not before:
                self._write_back(storage, storage.origin.code, before.value)

    def _write_back(self, storage: Storage, target: str, param: Value) -> None:
        inputs, position = self.ctx.graph.inputs, self.ctx.graph.body.params.index(param)
        inputs[position] = dataclasses.replace(inputs[position], new_contents=len(self.results))
        contents = self._output(off_tape(storage.contents.value))
        self.lines.append(
            f"if {contents} is not {target}: {self._call(host.write_back, target, contents)}"
        )
        if storage in self.ctx.versioned_inputs:
            self.lines.append(f"else: {self._call(bump_version, target)}")

    def _call(self, function: Any, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def _output(self, value: Value) -> str:
        self.results.append(value)
        return f"r{len(self.results) - 1}"

    def _tensor_output(self, operand: Operand) -> str:
        if self._spent and (make := self._spent.maker(operand)):
            return self._call(make, self._output(off_tape(operand.value)))
        self.needs_gradient |= not operand.stop_gradient
        return self._output(operand.value)

    def names(self, values: Iterable[Any]) -> str:
        """The inside of a tuple display."""
        return "".join(
            f"{self._starred(x) if type(x) is Spread else self.name(x)}, " for x in values
        )

    def name(self, value: Any) -> str:
        if type(value) is Unread:
            return value.origin.code
        if entry := self.ctx.heap.outside.get(id(value)):
            return entry.origin.code
        if type(value) is int and value in self.ctx.own_ids:
            self.ctx.lessons.ids_escape = True
            raise Restart
        if kinds.is_constant(value) and not (self.ctx.own_ids and type(value) is tuple):
            return self.constant(value)
        if id(value) not in self._names:
            expression = self._make(value)
            if not expression.isidentifier():
                self.lines.append(f"o{len(self.lines)} = {expression}")
                expression = f"o{len(self.lines) - 1}"
            self._names[id(value)] = expression, value
            if self.ctx.heap.is_mutable(value) and type(value) not in _BUILT_WHOLE:
                self._unfilled.append((expression, value))
        return self._names[id(value)][0]

    def _make(self, value: Any) -> str:
        """The object itself, or for a mutable one an empty shell, since it may hold itself."""
        cls = type(value)
        if cls is SymbolicTensor:
            return self._unless_twin(value, self._tensor(value))
        if cls is Storage:
            return value.origin.code if value.origin else self._tensor_output(value.contents)
        if cls is Varying:
            return self._number(value)
        if cls is Choice:
            return f"({self.names(value.options)})[{self._output(value.index)}.item()]"
        if cls is TensorName:
            return f"{self.name(value.tensor)}.name"
        if cls is tuple:
            return f"({self.names(value)})"
        if cls is types.MethodType and kinds.is_pinned(value.__func__):
            return self._call(_bind_builtin, self.names(kinds.parts_of(value) or ()))
        if (parts := kinds.parts_of(value)) is not None:
            return self._call(kinds.assemble, self.constant(cls), f"({self.names(parts)})")
        if cls is np.ndarray:
            return f"{self.constant(value.copy(order='K'))}.copy(order='K')"
        if cls in _STAND_INS:
            function, *fields = _STAND_INS[cls]
            return self._call(function, self.names(getattr(value, field) for field in fields))
        return self._shell(value) if self.ctx.heap.is_mutable(value) else self.constant(value)

    def _shell(self, value: Any) -> str:
        cls: Any = LiveGenerator if type(value) is Generator else type(value)
        if cls in (list, dict, set, types.CellType):
            return self._call(cls)
        if cls is types.FunctionType:
            cells = f"({self.names(value.__closure__)})" if value.__closure__ else "None"
            namespace = self.constant(value.__globals__)
            return self._call(cls, self.constant(value.__code__), namespace, "None", "None", cells)
        shell = self._call(kinds.native_base(cls).__new__, self.constant(cls))
        if issubclass(cls, collections.deque):
            return self._call(_bounded, shell, repr(value.maxlen))
        return shell

    def _fill(self, name: str, value: Any) -> None:
        items, fields = layout.snapshot(value)
        if items and type(value) is list:
            self.lines.append(f"{name} += ({self.names(items)})")
        elif items:
            self.lines.append(self._call(layout.fill, name, self._items(items)))
        for field, item in fields.items():
            if item is not ABSENT:
                self.lines.append(
                    self._call(layout.set_field, name, self.constant(field), self.name(item))
                )
        if (own := layout.own_dict(value)) is not None and id(own) not in self._names:
            table = self._call(layout.dict_descriptor(type(value)).__get__, name)
            self._names[id(own)] = table, own
            self._fill(table, own)
        elif own:
            self.lines.append(f"{self._call(layout.own_dict, name)}.update({self._items(own)})")

    def _items(self, items: Any) -> str:
        if type(items) is not dict:
            return f"({self.names(items)})"
        table = "{" + ", ".join(f"{self.name(k)}: {self.name(v)}" for k, v in items.items()) + "}"
        may_lack = any(type(value) is Choice or value is ABSENT for value in items.values())
        return self._call(_present, table) if may_lack else table

    def _number(self, number: Varying) -> str:
        if number.recipe is not None:
            return self._call(number.recipe[0], self.names(number.recipe[1:]))
        if number.shape is not None:
            return self._call(host.ElementCount, self._call(host.Size, self.name(number.shape)))
        if numbers.is_early(self.ctx, number):
            return numbers.origin_of(self.ctx, number).code
        return f"{self._output(numbers.as_value(self.ctx, number))}.item()"

    def _tensor(self, tensor: SymbolicTensor) -> str:
        storage, operand = tensor.storage, tensors.operand_of(tensor)
        is_alone = self._users[storage] <= 1 and not storage.origin
        if storage.which is not None and not tensor.views and (older := self._older(tensor)):
            own = self._tensor_output(operand) if is_alone else self.name(storage)
            return f"{{{older}}}.get({self._output(storage.which)}.item(), {own})"
        if is_alone and (operand.strides is None or not tensor.views):
            return self._tensor_output(operand)
        if tensor.views and not operand.stop_gradient and operand.value in self._operands:
            return self._tensor_output(operand)  # A new view would not lead to what used this one.
        # Whoever gets it can see that it is a view, so it has to be one.
        name = self.name(storage)
        for view in tensor.views:
            name = self._view(view, name, not operand.stop_gradient)
        if operand.stop_gradient and tensor.is_cut:
            name = f"{name}.detach()"
        return name

    def _unless_twin(self, tensor: SymbolicTensor, own: str) -> str:
        """A hook must see the gradient of a tensor that the code hands out under two names."""
        if (value := self._taped.get(tensor)) is None or not self._twins.get(value):
            return own
        for other, twin in self._taped.items():
            if twin in self._twins[value] and id(other) in self._names:
                differ = self._output(self._ages.order(value, twin))
                own = f"({own} if {differ}.item() else {self.name(other)})"
        return own

    @functools.cached_property
    def _taped(self) -> dict[SymbolicTensor, Value]:
        whole = [x for x in self.reached if type(x) is SymbolicTensor and not (x.views or x.is_cut)]
        contents = {x: x.storage.contents for x in whole if not x.origin}
        return {x: own.value for x, own in contents.items() if not own.stop_gradient}

    @functools.cached_property
    def _twins(self) -> dict[Value, set[Value]]:
        return possible_twins(self.ctx.graph, self._taped.values())

    @functools.cached_property
    def _ages(self) -> Ages:
        return Ages(self.ctx.graph)

    @functools.cached_property
    def _operands(self) -> set[Value]:
        return {value for node in self.ctx.graph.body.walk() for value in node.inputs}

    def _older(self, merged: SymbolicTensor) -> str:
        """The tensors that a merged one may be and that someone else can still see, by number."""
        return ", ".join(
            f"{number}: {self.name(tensor)}"
            for tensor, number in self.ctx.numbered.items()
            if tensor.storage in merged.storage.links
            and (tensor in self._reached_tensors or tensor.origin)
        )

    def _view(self, view: View, base: str, is_taped: bool) -> str:
        given: list[str] = []

        def slot(leaf: Any) -> Any:
            if leaf is view.base:
                given.append(base)
            elif type(leaf) is Operand:
                given.append(self._output(leaf.value))
            elif type(leaf) is Scalar:
                given.append(f"{self._output(leaf.value)}.item()")
            elif type(leaf) is Polynomial:
                given.append(self.name(numbers.integer(leaf)))
            else:
                return leaf
            return _Given(len(given) - 1)

        arguments = map_nest(slot, (view.args, view.kwargs))
        return self._call(
            _view_taker(view.kernel.function, arguments, view.position, is_taped), *given
        )

    def _starred(self, spread: Spread) -> str:
        if spread.columns:
            columns = (f"({self._starred(column)},)" for column in spread.columns)
            return "*" + self._call(_rows, self.constant(spread.kind), *columns)
        items = spread.items
        shape: Any = items.type.shape
        is_padded = None not in shape  # So that it may be empty.
        if is_padded:
            items = p.list_append(items, p.undefined(TensorType(items.dtype, shape)))
        stacked = self._tensor_output(
            Operand(p.list_join(items, 0, True), None, spread.stop_gradient)
        )
        rows = f"{stacked}.tolist()" if spread.kind in numbers.DTYPES else f"{stacked}.unbind()"
        if not spread.stop_gradient and has_used_items(self.ctx.graph, spread.items):
            rows = self._call(refusing_hooks, rows)
        return f"*{rows}[:-1]" if is_padded else f"*{rows}"

    def finish(self) -> None:
        """Adds the effects. Every `name` must have been asked for by now."""
        ctx = self.ctx
        effects = []  # What is printed comes first, since the journal may redirect `sys.stdout`.
        if ctx.modes["grad"] != UNCHANGED:
            effects.append(self._call(_set_grad_mode, self.name(ctx.modes["grad"])))
        for caller, function, args, kwargs in ctx.events:
            effects.append(
                self._call(caller, self.constant(function), self.name(args), self.name(kwargs))
            )
        if ctx.logs_in_graph:
            effects.append(self._call(_play_log))
        effects += [line for entry in ctx.heap.journalled.values() for line in self._effects(entry)]
        for tensor, slot in ctx.gradients.items():
            if gradients.is_changed(slot) and (tensor.origin or tensor in self._reached_tensors):
                effects.append(self._call(leave, self.name(tensor), self.names(slot)))
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        self.lines += effects
        self._start_vigil()

    def _start_vigil(self) -> None:
        outside = self.ctx.heap.outside

        def outlives(x: Any) -> bool:
            is_known = id(x) in outside or id(x) in self._names or kinds.is_pinned(x)
            return is_known and type(x) is not Storage  # The backward graph reads a tensor itself.

        places = [
            f"({self.name(x.owner)}, {self.constant(x.key)}, {x.words!r})"
            for x in self.ctx.late_reads.values()
            if self.needs_gradient and outlives(x.owner) and not isinstance(x.key, SymbolicTensor)
        ]
        if places:
            self.has_vigil = True
            self.lines.append(f"vigil.start({', '.join(places)})")

    def _effects(self, entry: Outside) -> Iterable[str]:
        target = entry.origin.code
        for field, value in (entry.fields or {}).items():
            setter = _set_class_attribute if type(field) is str else layout.set_field
            yield self._call(setter, target, self.constant(field), self.name(value))
        base = layout.container_base(type(entry.value))
        for key in entry.removed or ():
            yield self._call(
                _store, self.constant(base), target, self.name(key), self.constant(ABSENT)
            )
        for key, value in (entry.written or {}).items():
            if type(value) is Choice or value is ABSENT or type(entry.value) is not dict:
                yield self._call(
                    _store, self.constant(base), target, self.name(key), self.name(value)
                )
            else:
                yield f"{target}[{self.name(key)}] = {self.name(value)}"
        if entry.mirror is None:
            return
        items = list(entry.mirror)
        if items and type(items[0]) is Unread:
            if items[1:]:
                yield self._call(list.extend, target, f"({self.names(items[1:])})")
        elif list(map(id, items)) != list(map(id, entry.original)):
            yield self._call(layout.fill, target, f"({self.names(items)})")


_STAND_INS: dict[type, tuple[Any, ...]] = {
    Range: (range, "start", "stop", "step"),
    views.TableView: (views.real_view, "table", "kind"),
    views.TableProxy: (types.MappingProxyType, "table"),
    protocols.Super: (super, "__thisclass__", "__self__"),
}
_BUILT_WHOLE = {*_STAND_INS, SymbolicTensor, Storage}


class _Given(int):
    """Stands for an argument of a view's kernel that each call supplies."""


def _view_taker(function: Any, arguments: Any, position: int, is_taped: bool) -> Callable[..., Any]:
    def take_view(*given: Any) -> Any:
        args, kwargs = map_nest(lambda x: given[x] if type(x) is _Given else x, arguments)
        with eager.grad_mode(is_taped):
            results = leaves(function(*args, **kwargs))
        return [result for result in results if isinstance(result, host.Tensor)][position]

    return take_view


def _rows(cls: type, *columns: Any) -> list[Any]:
    return [kinds.assemble(cls, row) for row in zip(*columns, strict=True)]


def _bind_builtin(method: Any, owner: Any) -> Any:
    if type(method) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return method.__get__(owner)
    if type(method) is types.ClassMethodDescriptorType:
        return method.__get__(None, owner)
    return types.MethodType(method, owner)


def _bounded(items: Any, length: int | None) -> Any:
    collections.deque.__init__(items, (), length)
    return items


def _present(table: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if value is not ABSENT}


def _store(base: Any, table: Any, key: Any, value: Any) -> None:
    if value is not ABSENT:
        base.__setitem__(table, key, value)
    elif dict.__contains__(table, key):
        base.__delitem__(table, key)


def _set_class_attribute(cls: type, name: str, value: Any) -> None:
    if value is not ABSENT:
        type.__setattr__(cls, name, value)


def _set_grad_mode(mode: str) -> None:
    if mode != UNCHANGED:
        host.set_grad_enabled(mode == "on")


def _play_log() -> None:
    for caller, function, args, kwargs in take_log():
        caller(function, args, kwargs)
