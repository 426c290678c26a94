"""Matches arguments with an `input_spec`, and makes example arguments from one."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.static import InputSpec

from oarlock.capture.state import kinds
from oarlock.host import eager
from oarlock.ops.calls import map_nest

# Sizes to try for a free first axis, and for other free axes. Images start large: a map that the
# strides have shrunk to one pixel would have the trace assume that it always is.
_EXAMPLE_SIZES = ((4, 4), (32, 32), (96, 96), (224, 224))
_IMAGE_SIZES = ((4, 96), (4, 224), (32, 32), (4, 4))


def _is_free(size: Any) -> bool:
    return size is None or size == -1


def specs_in(nest: Any) -> Iterator[Any]:
    if isinstance(nest, InputSpec):
        yield nest
    elif isinstance(nest, list | tuple | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from specs_in(item)


def as_specs(nest: Any) -> Any:
    """Tensors stand for specs of their own shapes."""

    def spec(leaf: Any) -> Any:
        if issubclass(type(leaf), paddle.Tensor) and eager.is_plain(leaf):
            return InputSpec(list(leaf.shape), leaf.dtype, None, leaf.stop_gradient)
        return leaf

    return map_nest(spec, nest)


@dataclass(frozen=True)
class FunctionSpec:
    """A function's parameters, and the `input_spec` for them. `self` is not among them."""

    dygraph_function: Any
    input_spec: tuple[Any, ...] | None
    is_method: bool
    is_enforced: bool = True

    @functools.cached_property
    def positional_names(self) -> tuple[str, ...]:
        """Of all positional parameters, `self` included."""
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

    @property
    def flat_input_spec(self) -> list[Any] | None:
        return None if self.input_spec is None else list(specs_in(self.input_spec))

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
    wanted, shape = [None if _is_free(size) else size for size in spec.shape], list(value.shape)
    if len(wanted) != len(shape) or any(
        a not in (None, b) for a, b in zip(wanted, shape, strict=True)
    ):
        raise ValueError(f"argument `{name}` has shape {shape}, but its InputSpec says {wanted}")
    if eager.dtype_of(spec.dtype) != eager.dtype_of(value.dtype):
        found, declared = eager.dtype_of(value.dtype), eager.dtype_of(spec.dtype)
        raise ValueError(f"argument `{name}` has dtype {found}, but its InputSpec says {declared}")
    axes = frozenset(axis for axis, size in enumerate(wanted) if size is None)
    free[id(value)] = free.get(id(value), axes) & axes


def examples(nest: Any, for_saving: bool = False) -> Iterator[Any]:
    """Arguments that fit the specs, for trying in turn. Only their types matter."""

    def shape_of(spec: Any, sizes: tuple[int, int]) -> tuple[int, ...]:
        return tuple(sizes[axis > 0] if _is_free(n) else n for axis, n in enumerate(spec.shape))

    def example(leaf: Any, sizes: tuple[int, int], as_declared: bool) -> Any:
        if not isinstance(leaf, InputSpec):
            return leaf
        tensor = paddle.zeros(shape_of(leaf, sizes), leaf.dtype)
        tensor.stop_gradient = (
            (leaf.stop_gradient and not for_saving)
            or not as_declared
            or not tensor.is_floating_point()
        )
        return tensor

    specs = list(specs_in(nest))
    options = _IMAGE_SIZES if any(len(spec.shape) == 4 for spec in specs) else _EXAMPLE_SIZES
    distinct = {tuple(shape_of(spec, sizes) for spec in specs): sizes for sizes in options}
    # A spec asks for gradients unless told otherwise, which few models mean.
    # A saved model may be given an input that has them, and must then know where they stop.
    for as_declared in (for_saving, not for_saving):
        for sizes in distinct.values():
            yield map_nest(functools.partial(example, sizes=sizes, as_declared=as_declared), nest)


class Call:
    """The form of a call's arguments. It keeps none of the user's objects alive."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._nest = map_nest(_held_loosely, as_specs((args, kwargs)))
        except RecursionError:  # A container that holds itself.
            self._nest = _Loose(args)

    @property
    def form(self) -> str:
        """The same for calls whose tensors have the same shapes and dtypes."""

        def brief(leaf: Any) -> Any:
            return (
                (leaf.shape, leaf.dtype) if type(leaf) is InputSpec else getattr(leaf, "kind", leaf)
            )

        return repr(map_nest(brief, self._nest))

    def arguments(self) -> Any:
        return map_nest(lambda x: x.get() if type(x) is _Loose else x, self._nest)


class _Loose:
    def __init__(self, value: Any) -> None:
        self.kind = type(value).__name__
        self.reference = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: None

    def get(self) -> Any:
        if (value := self.reference()) is None:
            raise ValueError(
                f"the {self.kind} that the call was given is gone, so give an input_spec"
            )
        return value


def _held_loosely(leaf: Any) -> Any:
    return leaf if type(leaf) is InputSpec or kinds.is_constant(leaf) else _Loose(leaf)
