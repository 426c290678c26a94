"""Makes real tensors of the graph's results, with the views and identities that eager's have."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.capture.reconstruct import aliases
from oarlock.capture.reconstruct.autograd_meta import AutogradMeta
from oarlock.capture.reconstruct.script import Script
from oarlock.capture.state import kinds, numbers, tensors
from oarlock.capture.state.provenance import (
    as_integers,
    as_vector,
    is_plain_slice,
    is_scalar,
    view_taker,
)
from oarlock.capture.state.values import DynamicList, Provenance, Storage, SymbolicTensor
from oarlock.graph import DType, Polynomial, TensorType, Value
from oarlock.host import eager, tape
from oarlock.host.gradients import refusing_hooks
from oarlock.ops import primitives as p
from oarlock.ops.operands import Operand, Scalar, ViewCall
from oarlock.ops.taping import off_tape
from oarlock.transforms.autodiff.activity import has_used_items


class TensorMaker:
    def __init__(self, script: Script) -> None:
        # The script holds this, and a cycle would keep the user's objects until a collection.
        self.script: Script = weakref.proxy(script)
        self.ctx = script.ctx
        self._users = collections.Counter(
            x.storage for x in script.reached if type(x) is SymbolicTensor
        )
        self.autograd_meta = AutogradMeta(self.ctx)
        self._aliased = self._find_aliased()

    def output(self, operand: Operand) -> str:
        name = self._on_tape(operand)
        # The derivative goes by the path for inputs, but not for the leaves that the call makes.
        if operand.taped_if is None or operand.stop_gradient or not self.ctx.autograd.leaf_sites:
            return name
        return self.script.call(_taped_if, name, f"{self.script.output(operand.taped_if)}.item()")

    def _on_tape(self, operand: Operand) -> str:
        if not operand.stop_gradient and (make := self.autograd_meta.maker(operand.value)):
            return self.script.call(make, self.script.output(off_tape(operand.value)))
        self.script.needs_gradient |= not operand.stop_gradient
        return self.script.output(operand.value)

    def storage(self, storage: Storage) -> str:
        return storage.origin.code if storage.origin else self.output(storage.contents)

    def starred(self, spread: DynamicList) -> str:
        """A starred expression for the items of a dynamic list."""
        if spread.columns:
            columns = (f"({self.starred(column)},)" for column in spread.columns)
            return "*" + self.script.call(_rows, self.script.constant(spread.kind), *columns)
        return "*" + (self._restored[spread] if spread in self._aliased else self._items(spread))

    def _items(self, spread: DynamicList) -> str:
        items = spread.items
        self.autograd_meta.refuse_leaves(items)
        shape: Any = items.type.shape
        is_padded = None not in shape  # So that it may be empty.
        if is_padded:
            items = p.list_append(items, p.undefined(TensorType(items.dtype, shape)))
        stacked = self.output(Operand(p.list_join(items, 0, True), None, spread.stop_gradient))
        rows = f"{stacked}.tolist()" if spread.kind in numbers.DTYPES else f"{stacked}.unbind()"
        if issubclass(spread.kind, np.generic):
            rows = f"list({stacked}.numpy())"
        if spread.taped_if is not None and spread.may_stop_gradient and not spread.stop_gradient:
            padded = p.list_append(spread.taped_if, p.constant(False, DType.BOOL))
            flags = f"{self.script.output(p.list_join(padded, 0, True))}.tolist()"
            rows = f"[*{self.script.call(map, self.script.constant(_taped_if), rows, flags)}]"
        if not spread.stop_gradient and has_used_items(self.ctx.graph, spread.items):
            rows = self.script.call(refusing_hooks, rows)
        return f"{rows}[:-1]" if is_padded else rows

    def tensor(self, tensor: SymbolicTensor) -> str:
        storage, operand = tensor.storage, tensors.operand_of(tensor)
        if tensor.is_cut and tensor in self.ctx.autograd.leaves:
            self.autograd_meta.note_stopped(storage.contents.value)
        if storage.links and storage in self._aliased and tensor in self._restored:
            return self._restored[tensor]
        is_alone = self._users[storage] <= 1 and not (storage.origin or storage in self._aliased)
        # At some sizes it may take everything, and then it shares the state of autograd.
        is_slice = bool(tensor.views) and all(map(is_plain_slice, tensor.views))
        if is_slice and storage.contents.value in self.ctx.autograd.leaf_sites:
            is_alone = False
        if is_alone and (operand.strides is None or not tensor.views):
            return self.output(operand)
        parent = self._parent(tensor)
        views = tensor.views[len(parent.views) :] if parent else tensor.views
        # On the tape, a new view would not lead to what used this one.
        is_used = not all(view.is_whole for view in views) and not operand.stop_gradient
        is_used = is_used and operand.value in self._operands
        if is_used and is_alone:
            return self.output(operand)
        # Whoever gets it can see that it is a view, so it has to be one.
        name = base = self.script.name(parent or storage)
        for view in views:
            name = self._view(view, name, not (operand.stop_gradient or is_used))
        if is_used:
            name = self.script.call(tape.on_memory_of, name, self.output(operand))
            if all(map(is_plain_slice, views)):
                return self.script.call(_whole_or, base, name)
        if operand.stop_gradient and tensor.is_cut:
            name = f"{name}.detach()"
        return name

    def _parent(self, tensor: SymbolicTensor) -> SymbolicTensor | None:
        """The nearest view that is handed out too, through which its gradient has to pass."""
        bases = (self._taped_views.get((tensor.storage, id(view))) for view in tensor.views[-2::-1])
        return None if tensor.operand.stop_gradient else next(filter(None, bases), None)

    @functools.cached_property
    def _taped_views(self) -> dict[tuple[Storage, int], SymbolicTensor]:
        """The taped views that are handed out, by their storage and their last step."""
        views = (x for x in self.script.reached if type(x) is SymbolicTensor and x.views)
        taped = (x for x in views if not (x.operand.stop_gradient or x.is_cut))
        return {(x.storage, id(x.views[-1])): x for x in taped}

    @functools.cached_property
    def _operands(self) -> set[Value]:
        return {value for node in self.ctx.graph.body.walk() for value in node.inputs}

    def _find_aliased(self) -> dict[aliases.Holder, None]:
        ctx = self.ctx
        if not ctx.aliases.linked:
            return {}
        lists = [
            leaf for x in self.script.reached if type(x) is DynamicList for leaf in _columns(x)
        ]
        inputs = [x.storage for _, x in ctx.inputs.tensors.values()]
        aliased = dict.fromkeys(aliases.aliased(ctx, [*inputs, *self._users, *lists]))
        count = sum(1 for x in self.script.reached_tensors if x.storage in aliased and not x.origin)
        log = ctx.speculation_log
        if aliased and not log.has("trip-provenance"):
            if count > 1 or DynamicList in map(type, aliased):
                log.restart("trip-provenance")
            if not log.has("provenance"):
                log.restart("provenance")
        return aliased

    @functools.cached_property
    def _restored(self) -> dict[SymbolicTensor | DynamicList, str]:
        """The names of the copies that an `aliases.AliasRestorer` replaces."""
        script, table = self.script, self.ctx.aliases.provenance
        reached = [x for x in script.reached if type(x) is SymbolicTensor]
        members = [x for x in reached if x.storage in self._aliased]
        copies = [x for x in members if x.storage.links]
        lists = [x for x in self._aliased if type(x) is DynamicList]
        originals: list[Any] = [x for x in members if not x.storage.links and not x.origin]
        known = [(table.of_tensor(x), x) for x in originals]
        storages = [x for x in self._aliased if type(x) is Storage]
        known += [(table.of_storage(x), x) for x in storages if not x.links]
        outputs = [(table.of_tensor(x), self.output(tensors.operand_of(x))) for x in copies]
        groups = [
            [(self._numbers(parts), script.name(x)) for parts, x in reversed(known)],
            [(self._numbers(parts), output) for parts, output in outputs],
            [(self._numbers_of_items(x), self._items(x)) for x in lists],
        ]
        displays = ("[" + ", ".join(f"({a}, {b})" for a, b in group) + "]" for group in groups)
        call = script.call(aliases.AliasRestorer(table.steps).restore, *displays)
        script.lines.append(f"restored = {call}")
        replaced: list[SymbolicTensor | DynamicList] = [*copies, *lists]
        return {x: f"restored[{i}]" for i, x in enumerate(replaced)}

    def _numbers(self, provenance: Provenance) -> str:
        if all(type(part) is int for part in provenance):
            return repr(provenance)
        if len(provenance) == 1 and is_scalar(provenance[0]):
            return f"({self.script.output(as_integers(provenance[0]))}.item(),)"
        return f"(*{self.script.output(as_vector(provenance))}.tolist(),)"

    def _numbers_of_items(self, spread: DynamicList) -> str:
        assert spread.provenances is not None
        padded = p.list_append(spread.provenances, as_vector((0,)))  # So that it may be empty.
        return f"{self.script.output(p.list_join(padded, 0, False))}.tolist()"

    def _view(self, view: ViewCall, base: str, is_taped: bool) -> str:
        take, varying = view_taker(view)
        return self.script.call(_in_grad_mode(take, is_taped), base, *map(self._argument, varying))

    def _argument(self, leaf: Operand | Scalar | Polynomial) -> str:
        if isinstance(leaf, Polynomial):
            return self.script.name(numbers.integer(leaf))
        return self.script.output(leaf.value) + ".item()" * (type(leaf) is Scalar)


def _in_grad_mode(function: Callable[..., Any], is_taped: bool) -> Callable[..., Any]:
    def call(*given: Any) -> Any:
        with eager.grad_mode(is_taped):
            return function(*given)

    return call


def _taped_if(tensor: Any, flag: bool) -> Any:
    return tensor if flag else tensor.detach()


def _whole_or(base: Any, part: Any) -> Any:
    return base[...] if part.shape == base.shape else part


def _columns(spread: DynamicList) -> list[DynamicList]:
    return [leaf for column in spread.columns for leaf in _columns(column)] or [spread]


def _rows(cls: type, *columns: Any) -> list[Any]:
    return [kinds.assemble(cls, row) for row in zip(*columns, strict=True)]
