"""Remembers the state that a call can reach, so that every run of it can be undone."""

import functools
import operator
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from oarlock.api.verifying.comparing import jittered
from oarlock.api.verifying.reach import Binding, is_users_class, reach, slots_of
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, layout
from oarlock.host import eager
from oarlock.host import tensors as host

MADE_UP = "oarlock_verify_"
"""Starts each name that Paddle makes up in a run. Such names tell nothing."""


class Snapshot:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Any] = {}  # Each under the first path that leads to it.
        self._undos: list[Callable[[], Any]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
        ]
        seen: dict[int, Any] = {}
        for path, value in reach(roots):
            if type(value) not in kinds.SCALARS and id(value) not in seen:
                seen[id(value)] = value
                if is_tensor(value):
                    self.tensors[unused(path, self.tensors)] = value
                self._undos += _undos(value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        try:
            with (
                eager.generators_restored(),
                eager.grad_mode(eager.is_grad_enabled()),
                paddle.utils.unique_name.guard(MADE_UP),
            ):
                yield
        finally:
            for undo in self._undos:
                undo()

    def jitter(self, draws: np.random.Generator) -> None:
        for tensor in self.tensors.values():
            _write(tensor, jittered(tensor, draws))


def unused(name: str, taken: Mapping[str, Any]) -> str:
    """The name, primed until it is free: two functions may each have a variable of one name."""
    while name in taken:
        name += "'"
    return name


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), eager.Tensor) and eager.is_plain(value)


def drop_gradient(tensor: Any) -> None:
    if tensor.is_leaf and tensor.grad is not None:
        is_stopped, tensor.stop_gradient = tensor.stop_gradient, False
        tensor.clear_gradient(False)
        tensor.stop_gradient = is_stopped


def _undos(value: Any) -> Iterator[Callable[[], Any]]:
    cls, partial = type(value), functools.partial
    if is_tensor(value):
        yield _TensorState(value).restore
    elif cls is Binding:
        yield partial(_rebind, value, value.namespace.get(value.name, ABSENT))
    elif cls is np.ndarray and value.flags.writeable:
        yield partial(_refill_array, value, value.copy())
    elif cls is random.Random:
        yield partial(value.setstate, value.getstate())
    elif cls is np.random.RandomState:
        yield partial(value.set_state, value.get_state(legacy=False))
    elif cls is np.random.Generator:
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif is_users_class(value):
        yield partial(_refill_class, value, dict(kinds.class_dict(value)))
    elif not issubclass(cls, type):
        if (items := layout.items_of(value)) is not None:
            yield partial(_refill, value, items)
        for field in slots_of(value):
            yield partial(layout.set_field, value, field, layout.get_field(value, field))


def _rebind(binding: Binding, value: Any) -> None:
    if value is ABSENT:
        binding.namespace.pop(binding.name, None)
    else:
        binding.namespace[binding.name] = value


def _refill_array(array: Any, saved: Any) -> None:
    if array.shape == saved.shape and array.tobytes() != saved.tobytes():
        array[...] = saved


def _refill_class(cls: type, saved: dict[str, Any]) -> None:
    for name in kinds.class_dict(cls).keys() - saved.keys():
        type.__delattr__(cls, name)
    for name, value in saved.items():
        if kinds.class_dict(cls).get(name, ABSENT) is not value:
            type.__setattr__(cls, name, value)


def _refill(container: Any, saved: Any) -> None:
    """Restores a container's items if they have changed. Another thread may be reading it."""
    now = layout.items_of(container)
    if type(saved) is dict:
        before, after = [*saved, *saved.values()], [*now, *now.values()]
    else:
        before, after = saved, now
    if len(before) != len(after) or not all(map(operator.is_, before, after)):
        layout.fill(container, saved)


def _write(tensor: Any, contents: Any) -> None:
    """Overwrites a tensor, if it can without a new version, which tape and frozen graphs check."""
    if tensor.is_contiguous() and not tensor.offset:
        tensor.detach().copy_(contents, True)
    else:
        host.write_back(tensor, contents)


def _alias(tensor: Any) -> Any:
    """Another tensor on the same memory. One that is only detached would follow a `reshape_`."""
    bare = tensor.detach()
    has_layout = bare.shape and 0 not in bare.shape
    return bare.as_strided(bare.shape, bare.strides, bare.offset) if has_layout else bare


class _TensorState:
    def __init__(self, tensor: Any) -> None:
        self.tensor, self.alias, self.elements = tensor, _alias(tensor), tensor.detach().clone()
        self.was_leaf, self.stop_gradient = tensor.is_leaf, tensor.stop_gradient
        grad: Any = tensor.grad if tensor.is_leaf else None
        self.grad = grad.detach().clone() if is_tensor(grad) else None

    def restore(self) -> None:
        tensor, alias = self.tensor, self.alias
        if self.was_leaf and not tensor.is_leaf:
            tensor.detach_()
        if any(read(tensor) != read(alias) for read in _PLACEMENT):
            tensor.data = _alias(alias)
        if tensor.numpy().tobytes() != self.elements.numpy().tobytes():
            _write(tensor, self.elements)
        if self.grad is None:
            drop_gradient(tensor)
        else:
            tensor.grad = self.grad.clone()
        tensor.stop_gradient = self.stop_gradient


_PLACEMENT = (operator.attrgetter("shape", "strides", "dtype"), eager.memory_of)
