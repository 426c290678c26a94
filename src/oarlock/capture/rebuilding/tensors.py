"""Makes real tensors of the graph's results, with the views and identities that eager's have."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.capture.rebuilding.script import Script
from oarlock.capture.rebuilding.standing import Standing
from oarlock.capture.state import kinds, numbers, tensors
from oarlock.capture.state.values import (
    Spread,
    Storage,
    SymbolicTensor,
)
from oarlock.graph import Polynomial, TensorType, Value
from oarlock.host import eager, tape
from oarlock.host import tensors as host
from oarlock.host.gradients import refusing_hooks
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves, map_nest
from oarlock.ops.operands import Operand, Scalar, View
from oarlock.ops.taping import off_tape
from oarlock.transforms.differentiate.ages import Ages
from oarlock.transforms.differentiate.relations import has_used_items, possible_twins


class TensorMaker:
    def __init__(self, script: Script) -> None:
        # The script holds this, and a cycle would keep the user's objects until a collection.
        self.script: Script = weakref.proxy(script)
        self.ctx = script.ctx
        self._users = collections.Counter(
            x.storage for x in script.reached if type(x) is SymbolicTensor
        )
        self.standing = Standing(self.ctx)

    def output(self, operand: Operand) -> str:
        if not operand.stop_gradient and (make := self.standing.maker(operand.value)):
            return self.script.call(make, self.script.output(off_tape(operand.value)))
        self.script.needs_gradient |= not operand.stop_gradient
        return self.script.output(operand.value)

    def storage(self, storage: Storage) -> str:
        if storage.origin:
            return storage.origin.code
        own = self.output(storage.contents)
        for other in self._twins.get(storage, ()):
            if not other.links or id(other) in self.script.named:
                order = self._ages.order(storage.contents.value, other.contents.value)
                differ = self.script.output(order)
                own = f"({own} if {differ}.item() else {self.script.name(other)})"
        return own

    def starred(self, spread: Spread) -> str:
        """The items, to stand in a display."""
        if spread.columns:
            columns = (f"({self.starred(column)},)" for column in spread.columns)
            return "*" + self.script.call(_rows, self.script.constant(spread.kind), *columns)
        items = spread.items
        self.standing.refuse_leaves(items)
        shape: Any = items.type.shape
        is_padded = None not in shape  # So that it may be empty.
        if is_padded:
            items = p.list_append(items, p.undefined(TensorType(items.dtype, shape)))
        stacked = self.output(Operand(p.list_join(items, 0, True), None, spread.stop_gradient))
        rows = f"{stacked}.tolist()" if spread.kind in numbers.DTYPES else f"{stacked}.unbind()"
        if issubclass(spread.kind, np.generic):
            rows = f"list({stacked}.numpy())"
        if not spread.stop_gradient and has_used_items(self.ctx.graph, spread.items):
            rows = self.script.call(refusing_hooks, rows)
        return f"*{rows}[:-1]" if is_padded else f"*{rows}"

    def tensor(self, tensor: SymbolicTensor) -> str:
        storage, operand = tensor.storage, tensors.operand_of(tensor)
        is_alone = self._users[storage] <= 1 and not storage.origin and storage not in self._twins
        older = self._older(storage) if self.script.is_break or not tensor.views else ""
        if older and not tensor.views:
            own = self.output(operand) if is_alone else self.script.name(storage)
            return self._pick(storage, older, own)
        if is_alone and not older and (operand.strides is None or not tensor.views):
            return self.output(operand)
        # On the tape, a new view would not lead to what used this one.
        is_used = bool(tensor.views) and not operand.stop_gradient
        is_used = is_used and operand.value in self._operands
        if is_used and is_alone and not older:
            return self.output(operand)
        # Whoever gets it can see that it is a view, so it has to be one.
        if parent := self._parent(tensor):
            name, views = self.script.name(parent), tensor.views[len(parent.views) :]
        else:
            name, views = self.script.name(storage), tensor.views
            name = self._pick(storage, older, name) if older else name
        for view in views:
            name = self._view(view, name, not (operand.stop_gradient or is_used))
        if is_used:
            return self.script.call(tape.on_memory_of, name, self.output(operand))
        if operand.stop_gradient and tensor.is_cut:
            name = f"{name}.detach()"
        return name

    def _parent(self, tensor: SymbolicTensor) -> SymbolicTensor | None:
        """The nearest view that is handed out too, through which its gradient has to pass."""
        found = (self._taped_views.get((tensor.storage, id(view))) for view in tensor.views[-2::-1])
        return None if tensor.operand.stop_gradient else next(filter(None, found), None)

    @functools.cached_property
    def _taped_views(self) -> dict[tuple[Storage, int], SymbolicTensor]:
        """By their storage and their last step."""
        views = (x for x in self.script.reached if type(x) is SymbolicTensor and x.views)
        taped = (x for x in views if not (x.operand.stop_gradient or x.is_cut))
        return {(x.storage, id(x.views[-1])): x for x in taped}

    @functools.cached_property
    def _twins(self) -> dict[Storage, list[Storage]]:
        """For each storage, the others that it may be, depending on the path.

        Code after a break may write to one and read the other. At the end it matters only on the
        tape: a hook must see the gradient of a tensor that is handed out under two names.
        """
        merged = [x for x in self._users if x.links]
        twins: dict[Storage, list[Storage]] = collections.defaultdict(list)
        if self.script.is_break:
            inputs = [x.storage for _, x in self.ctx.input_tensors.values()]
            for one, other in itertools.product(merged, dict.fromkeys([*inputs, *self._users])):
                if one is not other and not one.aliases.isdisjoint(other.aliases):
                    twins[one].append(other)
                    twins.setdefault(other, [])
        else:
            taped = {x.contents.value: x for x in merged if not x.contents.stop_gradient}
            for value, others in possible_twins(self.ctx.graph, taped).items():
                if others:
                    twins[taped[value]] = [x for own, x in taped.items() if own in others]
        return dict(twins)

    @functools.cached_property
    def _ages(self) -> Ages:
        return Ages(self.ctx.graph)

    @functools.cached_property
    def _operands(self) -> set[Value]:
        return {value for node in self.ctx.graph.body.walk() for value in node.inputs}

    def _older(self, merged: Storage) -> str:
        """The tensors that a merged one may be and that someone else can still see, by number."""
        return ", ".join(
            f"{number}: {self.script.name(tensor)}"
            for tensor, number in (self.ctx.numbered if merged.which is not None else {}).items()
            if tensor.storage in merged.links
            and (tensor in self.script.reached_tensors or tensor.origin)
        )

    def _pick(self, merged: Storage, older: str, own: str) -> str:
        assert merged.which is not None
        return f"{{{older}}}.get({self.script.output(merged.which)}.item(), {own})"

    def _view(self, view: View, base: str, is_taped: bool) -> str:
        given: list[str] = []

        def slot(leaf: Any) -> Any:
            if leaf is view.base:
                given.append(base)
            elif type(leaf) is Operand:
                given.append(self.script.output(leaf.value))
            elif type(leaf) is Scalar:
                given.append(f"{self.script.output(leaf.value)}.item()")
            elif type(leaf) is Polynomial:
                given.append(self.script.name(numbers.integer(leaf)))
            else:
                return leaf
            return _Given(len(given) - 1)

        arguments = map_nest(slot, (view.args, view.kwargs))
        return self.script.call(
            _view_taker(view.kernel.function, arguments, view.position, is_taped), *given
        )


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
