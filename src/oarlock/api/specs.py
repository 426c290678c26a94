"""Describes arguments by `InputSpec`s, and matches them with an `input_spec`."""

import functools
import inspect
import operator
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.static import InputSpec

from oarlock.capture.state import kinds
from oarlock.host import eager
from oarlock.ops.calls import map_nest


def is_free(size: Any) -> bool:
    return size is None or size == -1


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and any("_fields" in kinds.class_dict(x) for x in kinds.mro(cls))


def map_arguments(change: Callable[[Any], Any], nest: Any) -> Any:
    """`map_nest`, also through named tuples and OrderedDicts. It runs none of the user's code."""

    def enter(item: Any) -> Any:
        cls = type(item)
        if cls is OrderedDict:
            return OrderedDict(map_nest(enter, dict(item)))
        if _is_named_tuple(cls):
            old = list(tuple.__iter__(item))
            new = map_nest(enter, old)
            return item if all(map(operator.is_, old, new)) else tuple.__new__(cls, new)
        return change(item)

    return map_nest(enter, nest)


def argument_leaves(nest: Any) -> list[Any]:
    leaves: list[Any] = []
    map_arguments(leaves.append, nest)
    return leaves


def specs_in(nest: Any) -> Iterator[Any]:
    if isinstance(nest, InputSpec):
        yield nest
    elif isinstance(nest, list | tuple | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from specs_in(item)


def as_specs(nest: Any) -> Any:
    """The nest, with each tensor replaced by a spec of its shape."""

    def spec(leaf: Any) -> Any:
        if issubclass(type(leaf), paddle.Tensor) and eager.is_plain(leaf):
            return InputSpec(list(leaf.shape), leaf.dtype, None, leaf.stop_gradient)
        return leaf

    return map_arguments(spec, nest)


@dataclass(frozen=True)
class FunctionSpec:
    """A function's parameters, and the `input_spec` for them. `self` is not among them."""

    dygraph_function: Any
    input_spec: tuple[Any, ...] | None
    is_method: bool
    is_enforced: bool = True

    @functools.cached_property
    def positional_names(self) -> tuple[str, ...]:
        """The names of all positional parameters, `self` included."""
        try:
            parameters = inspect.signature(self.dygraph_function).parameters.values()
        except (TypeError, ValueError):
            return ()
        return tuple(
            p.name for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
        )

    @property
    def args_name(self) -> list[str]:
        return list(self.positional_names[self.is_method :])

    def free_axes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, frozenset[int]]:
        """The axes that the spec leaves open, by the `id` of each tensor that it describes."""
        free: dict[int, frozenset[int]] = {}
        args, names = args[self.is_method :], self.args_name
        for position, spec in enumerate(self.input_spec or ()):
            name = names[position] if position < len(names) else f"args[{position}]"
            try:
                if position < len(args):
                    _match(spec, args[position], name, free)
                elif name in kwargs:
                    _match(spec, kwargs[name], name, free)
            except ValueError as error:
                if self.is_enforced:
                    raise
                warnings.warn(str(error), stacklevel=1)
        return free


def _match(spec: Any, value: Any, name: str, free: dict[int, frozenset[int]]) -> None:
    if isinstance(spec, InputSpec):
        _match_tensor(spec, value, name, free)
    elif next(specs_in(spec), None) is None or value is None:
        return
    elif isinstance(spec, dict):
        if not isinstance(value, dict):
            raise ValueError(
                f"argument `{name}` is a {type(value).__name__}, but its spec is a dict"
            )
        if missing := [key for key in spec if key not in value and any(specs_in(spec[key]))]:
            raise ValueError(f"argument `{name}` lacks the key {missing[0]!r} that its spec has")
        for key in spec.keys() & value.keys():
            _match(spec[key], value[key], f"{name}[{key!r}]", free)
    elif isinstance(value, list | tuple) and len(value) >= len(spec):
        for index, inner in enumerate(spec):
            _match(inner, value[index], f"{name}[{index}]", free)
    else:
        raise ValueError(
            f"argument `{name}` is not a sequence of {len(spec)} items, as its spec is"
        )


def _match_tensor(spec: Any, value: Any, name: str, free: dict[int, frozenset[int]]) -> None:
    if not isinstance(value, paddle.Tensor):
        return
    wanted, shape = [None if is_free(size) else size for size in spec.shape], list(value.shape)
    if len(wanted) != len(shape) or any(
        a not in (None, b) for a, b in zip(wanted, shape, strict=True)
    ):
        raise ValueError(f"argument `{name}` has shape {shape}, but its InputSpec says {wanted}")
    if eager.dtype_of(spec.dtype) != eager.dtype_of(value.dtype):
        actual, declared = eager.dtype_of(value.dtype), eager.dtype_of(spec.dtype)
        raise ValueError(f"argument `{name}` has dtype {actual}, but its InputSpec says {declared}")
    axes = frozenset(axis for axis, size in enumerate(wanted) if size is None)
    free[id(value)] = free.get(id(value), axes) & axes


class CallStructure:
    """The form of a call's arguments. It keeps none of the user's objects alive."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._nest = map_arguments(_held_weakly, as_specs((args, kwargs)))
        except RecursionError:  # A container that holds itself.
            self._nest = _WeakArgument(args)

    @property
    def form(self) -> str:
        """A key that is the same for calls whose tensors have the same shapes and dtypes."""

        def brief(leaf: Any) -> Any:
            return (
                (leaf.shape, leaf.dtype) if type(leaf) is InputSpec else getattr(leaf, "kind", leaf)
            )

        return repr(map_arguments(brief, self._nest))

    @property
    def specs(self) -> list[InputSpec]:
        return list(specs_in(self._nest))

    def arguments(self) -> Any:
        return map_arguments(lambda x: x.get() if type(x) is _WeakArgument else x, self._nest)


class _WeakArgument:
    def __init__(self, value: Any) -> None:
        self.kind = type(value).__name__
        self.reference = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: None

    def get(self) -> Any:
        if (value := self.reference()) is None:
            raise ValueError(
                f"the {self.kind} that the call was given is gone, so give an input_spec"
            )
        return value


def _held_weakly(leaf: Any) -> Any:
    return leaf if type(leaf) is InputSpec or kinds.is_constant(leaf) else _WeakArgument(leaf)
