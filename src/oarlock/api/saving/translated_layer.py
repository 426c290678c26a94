"""`load`, and the Layer that it gives."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.static import InputSpec

from oarlock.api.inspecting.programs import weight_watchers
from oarlock.api.static_function import Options, StaticFunction
from oarlock.capture.rules.table import add_rule, replace
from oarlock.formats.errors import Malformed
from oarlock.formats.files.reading import Method, Model, blaming, read_model, static_program
from oarlock.formats.to_python.function import to_python
from oarlock.host import eager, jit
from oarlock.host import files as host
from oarlock.host.names import LAYER_TABLES

# A Program's blocks and ops do not keep it alive, and kill the process once it is gone.
_programs: "weakref.WeakKeyDictionary[Method, Any]" = weakref.WeakKeyDictionary()


def load(path: Any, **configs: Any) -> "TranslatedLayer":
    """Loads what `oarlock.save` or Paddle saved, as `.json` or as `.pdmodel`.

    Args:
        path: The files' prefix, one of the files, or a folder that holds one model.
        configs: `model_filename` and `params_filename` name the files within a folder.

    Raises:
        ValueError: A file is missing, damaged or of a newer format. The message names it.
    """
    for name in configs.keys() - {"model_filename", "params_filename"}:
        raise ValueError(f"load() has no config {name!r}")
    with jit.dynamic_mode():
        return TranslatedLayer(read_model(path, **configs))


class TranslatedLayer(Layer):
    """A loaded model. It starts in eval mode, in which its weights get no gradients.

    Its weights are frozen until it first hands them out. Paddle gives no sign of a write, nor of an
    address that someone keeps, so from then on every call reads them.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._saved = model.methods
        declared = model.declared
        self._properties = list(model.properties)
        self._keys = keys = {name: f"param_{i}" for i, name in enumerate(sorted(declared))}
        for name, var in sorted(declared.items()):
            unique = paddle.utils.unique_name.generate(name)
            weight = host.as_parameter(model.weights[name], unique, not var.stop_gradient)
            self.add_parameter(keys[name], weight)
        for name, method in model.methods.items():
            with blaming(method.path):
                self._check_free(name)
                function = _method(name, method, [keys[w] for w in method.program.weights])
            self.__dict__[name] = _LoadedFunction(function, self)
        for name, value in model.properties.items():
            with blaming(next(iter(model.methods.values())).path):
                self._check_free(name)
            self.__dict__[name] = value
        self.eval()
        self.__dict__.update(_is_exposed=False, _has_run_eagerly=False)

    @property
    def _parameters(self) -> Any:
        """The weights, now marked as exposed. Every method of any Layer reaches them here."""
        self.__dict__["_is_exposed"] = True
        return self.__dict__["_parameters"]

    @_parameters.setter
    def _parameters(self, parameters: Any) -> None:
        self.__dict__.update(_parameters=parameters, _is_exposed=True)

    def __getattr__(self, name: str) -> Any:
        """Looks up a member. Paddle's would read `_parameters` even to fail, as in `hasattr`."""
        for table in LAYER_TABLES:
            if name in self.__dict__.get(table, ()):
                return super().__getattr__(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, paddle.Tensor):
            self.__dict__["_is_exposed"] = True

    def __copy__(self) -> "TranslatedLayer":
        """A shallow copy, which shares the weights."""
        twin = object.__new__(type(self))
        self.__dict__["_is_exposed"] = True
        twin.__dict__.update(self.__dict__)
        return twin

    def _note_listed(self, tensors: list[Any]) -> None:
        """Unfreezes the weights if a concrete program lists one, which hands it out."""
        weights = self.__dict__.get("_parameters", {}).values()  # A copy may be under way.
        if not set(map(id, weights)).isdisjoint(map(id, tensors)):
            self.__dict__["_is_exposed"] = True

    def _check_free(self, name: str) -> None:
        is_taken = name.startswith("__") or name in vars(self) or hasattr(self, name)
        if is_taken and (name != "forward" or name in vars(self)):
            raise Malformed(f"its method or property {name!r} would hide a part of the Layer")

    def forward(self, *inputs: Any) -> Any:
        raise NotImplementedError(f"the model has no `forward`, only {', '.join(self._saved)}")

    def program(self, method_name: str = "forward") -> Any:
        """A method as a `paddle.static.Program`, for reading. Changes to it have no effect."""
        method = self._method(method_name)
        if method not in _programs:
            _programs[method] = static_program(method)
        return _programs[method]

    def _method(self, name: str) -> Method:
        if name not in self._saved:
            raise ValueError(f"the model has no method {name!r}, only {', '.join(self._saved)}")
        return self._saved[name]

    def _weight(self, name: str) -> Any:
        """A weight by the name that it has in the files. It must only be read."""
        return self.__dict__["_parameters"][self._keys[name]]

    def _input_spec(self, method_name: str = "forward") -> list[Any]:
        inputs = self._method(method_name).program.inputs
        return [InputSpec(var.shape, var.dtype.value, name) for name, var in inputs.items()]

    def _output_spec(self, method_name: str = "forward") -> list[Any]:
        outputs = self._method(method_name).program.outputs
        return [InputSpec(var.shape, var.dtype.value, name) for name, var in outputs]


class _LoadedFunction(StaticFunction):
    """A loaded method. Like any it keeps its Layer alive, and like Paddle's it takes arrays."""

    def __init__(self, function: Any, layer: Layer) -> None:
        super().__init__(function, Options(freeze=True), layer)
        self._layer = weight_watchers[id(layer)] = layer

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _LoadedFunction(self._function, copy.deepcopy(self._layer, memo))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for given in args:
            if type(given) is np.ndarray:
                args = tuple(paddle.to_tensor(x) if type(x) is np.ndarray else x for x in args)
                break
        _thaw_if_stale(self)
        return StaticFunction.__call__(self, *args, **kwargs)


def _thaw_if_stale(function: _LoadedFunction) -> None:
    state = function._layer.__dict__
    if state["_has_run_eagerly"]:  # An eager kernel may have written a weight that is frozen.
        functions = [x for x in list(state.values()) if type(x) is _LoadedFunction]
        state["_is_exposed"] |= any(x._engine.has_frozen for x in functions)
        state["_has_run_eagerly"] = False
    if state["_is_exposed"] and function._engine.may_freeze:
        function._engine.thaw()


def _parameters_of(layer: TranslatedLayer) -> Any:
    layer.__dict__["_has_run_eagerly"] = True
    return layer.__dict__["_parameters"]


# Compiled code hands nothing out, and what it writes is seen.
replace(_parameters_of, lambda layer: layer.__dict__["_parameters"])
add_rule(_thaw_if_stale, lambda ctx, function: None)


def _method(name: str, saved: Method, keys: list[str]) -> Callable[..., Any]:
    run, weight_keys = to_python(saved.program), tuple(keys)
    expected = tuple(
        (label, var.shape, eager.PADDLE_DTYPES[var.dtype])
        for label, var in saved.program.inputs.items()
    )

    def method(self: Any, *inputs: Any) -> Any:
        _check_inputs(inputs, expected)
        parameters = _parameters_of(self)
        weights = [parameters[key] for key in weight_keys]
        if self.training or not all(x.stop_gradient for x in inputs):
            results = run(weights, *inputs)
        else:
            with paddle.no_grad():
                results = run(weights, *inputs)
        return results[0] if len(results) == 1 else results

    method.__name__ = method.__qualname__ = name
    return method


def _check_inputs(inputs: tuple[Any, ...], expected: tuple[Any, ...]) -> None:
    """Refuses inputs of other types, since a program may have a fixed size built in."""
    if len(inputs) != len(expected):
        names = ", ".join(name for name, _, _ in expected)
        raise TypeError(f"the model takes {len(expected)} inputs ({names}), not {len(inputs)}")
    for x, (name, shape, dtype) in zip(inputs, expected, strict=True):
        if not isinstance(x, paddle.Tensor):
            raise TypeError(f"input `{name}` must be a Tensor or an array, not {type(x).__name__}")
        fits = x.dtype == dtype and len(x.shape) == len(shape)
        for axis, size in enumerate(shape):
            fits = fits and (size == -1 or x.shape[axis] == size)
        if not fits:
            raise ValueError(
                f"input `{name}` is {x.dtype}{list(x.shape)},"
                f" and the model takes {dtype}{list(shape)}"
            )
