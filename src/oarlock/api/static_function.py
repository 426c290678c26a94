"""The compiled function, and how it lives on a Layer."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import types
import weakref
from typing import Any

from paddle.nn import Layer

from oarlock.api.engine import Engine
from oarlock.api.inspecting.introspection import Introspection
from oarlock.api.specs import FunctionSpec
from oarlock.capture.rules.table import add_rule, method, replace
from oarlock.host import jit
from oarlock.runtime.program import Backend


def enable_to_static(enable_to_static_bool: bool) -> None:
    """With False, every compiled function runs eagerly until this is called with True."""
    if not isinstance(enable_to_static_bool, bool):
        kind = type(enable_to_static_bool).__name__
        raise TypeError(f"enable_to_static_bool must be a bool, not {kind}")
    jit.set_enabled(enable_to_static_bool)


def _runs_as_written() -> bool:
    return not jit.is_enabled()


# A compiled function that another one calls becomes part of the caller's graph, Paddle's too.
add_rule(_runs_as_written, lambda ctx: True)
replace(method(jit.Decorated, "__call__"), jit.call_undecorated)
replace(method(jit.Decorated, "__get__"), jit.bind_undecorated)


@dataclasses.dataclass(frozen=True)
class Options:
    input_spec: tuple[Any, ...] | None = None
    backend: Backend = "native"
    full_graph: bool = False
    is_property: bool = False
    freeze: bool = False
    enforces_spec: bool = True


class StaticFunction(Introspection):
    """What `to_static` makes of a function or a method. It holds a Layer only weakly."""

    def __init__(self, function: Any, options: Options, instance: Layer | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        if type(function) is types.FunctionType:
            vars(self).update(vars(function), __wrapped__=function)
        self._function, self._options = function, options
        self._instance = None if instance is None else weakref.ref(instance)
        self._per_instance: dict[int, StaticFunction] = {}
        is_method = instance is not None
        spec = FunctionSpec(function, options.input_spec, is_method, options.enforces_spec)
        self._engine = Engine(spec, options.backend, options.full_graph, options.freeze)
        if is_method:
            self._look_like_a_method()

    def _look_like_a_method(self) -> None:
        """`inspect.signature` is to leave `self` out, and `getfullargspec` to have it."""
        self.__wrapped__ = types.MethodType(self._function, weakref.proxy(self.class_instance))
        for name in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
            if hasattr(self._function, name):
                setattr(self, name, getattr(self._function, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._instance is not None:
            instance = self._instance()
            args = (self.class_instance if instance is None else instance, *args)
        if _runs_as_written():
            return self._function(*args, **kwargs)
        return self._engine.run(self._function, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or self._instance is not None:
            return self
        if is_traced():
            return types.MethodType(self._function, instance)
        if not type(instance).__weakrefoffset__:
            return types.MethodType(self._method_of_objects, instance)
        if (bound := self._per_instance.get(id(instance))) is None:
            bound = StaticFunction(self._function, self._options, instance)
            bound = self._per_instance.setdefault(id(instance), bound)
            weakref.finalize(instance, self._per_instance.pop, id(instance), None).atexit = False
        if isinstance(instance, Layer):
            return bound
        holding = object.__new__(StaticFunction)  # Like any method, it keeps its object alive.
        vars(holding).update(vars(bound), _held=instance)
        return holding

    @functools.cached_property
    def _method_of_objects(self) -> StaticFunction:
        """The method that all instances without weak references share. Guards tell them apart."""
        shared = StaticFunction(self._function, self._options)
        shared._engine.spec = dataclasses.replace(shared._engine.spec, is_method=True)
        return shared

    @property
    def class_instance(self) -> Layer | None:
        """The Layer that this is a method of."""
        if self._instance is None:
            return None
        if (instance := self._instance()) is None:
            raise RuntimeError(
                f"the instance of the compiled `{self._engine.name}` has been deleted"
            )
        return instance

    @property
    def dygraph_function(self) -> Any:
        """The original, bound to its Layer if it has one."""
        instance = self.class_instance
        return self._function if instance is None else types.MethodType(self._function, instance)

    @property
    def is_property(self) -> bool:
        return self._options.is_property

    def train(self) -> None:
        self._expect_mode(True)

    def eval(self) -> None:
        self._expect_mode(False)

    def _expect_mode(self, is_training: bool) -> None:
        instance = self.class_instance
        if isinstance(instance, Layer) and instance.training != is_training:
            switch = "train" if is_training else "eval"
            raise RuntimeError(
                f"a method follows the mode of its Layer: call the Layer's {switch}()"
            )

    def rollback(self) -> Any:
        """Puts the original back wherever this stands on its Layer, and returns it."""
        original, instance = self.dygraph_function, self.class_instance
        if instance is None:
            return original
        if type(self._function) is Unbound:
            original = self._function.function
        attributes, cls = vars(instance), type(instance)
        names = [name for name, value in attributes.items() if value is self]
        for base in cls.__mro__:
            for name, value in vars(base).items():
                bound = type(value) is StaticFunction and value._per_instance.get(id(instance))
                is_source = bound and bound._engine is self._engine
                if is_source and name not in attributes:
                    names.append(name)
        for name in names:
            if inspect.getattr_static(cls, name, None) is self._function:
                attributes.pop(name, None)  # A bound method there would tie the Layer in a cycle.
            else:
                attributes[name] = original
        return original

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        instance = self.class_instance
        if instance is None:
            return self
        if id(instance) not in memo:  # Nothing else would keep the copy of the Layer alive.
            return copy.deepcopy(self.dygraph_function, memo)
        return StaticFunction(
            copy.deepcopy(self._function, memo), self._options, memo[id(instance)]
        )

    def __reduce__(self) -> Any:
        function = self._function
        named = _by_name(function)
        if named is self:
            return function.__qualname__
        return _unpickled, (
            named if type(named) is StaticFunction else function,
            self._options,
            self.class_instance,
        )

    def __repr__(self) -> str:
        return f"<StaticFunction {getattr(self, '__qualname__', self._engine.name)}>"


def is_traced() -> bool:
    """True in code that is being captured."""
    return False


add_rule(is_traced, lambda ctx: True)


class Unbound:
    """A plain function that a Layer holds as its `forward`, in the form of a method."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        with contextlib.suppress(TypeError, ValueError):
            plain = inspect.signature(function)
            layer = inspect.Parameter("_layer", inspect.Parameter.POSITIONAL_ONLY)
            self.__signature__ = plain.replace(parameters=[layer, *plain.parameters.values()])

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _by_name(function: Any) -> Any:
    """What stands under the function's name, which for a decorated one is not the function."""
    named: Any = sys.modules.get(getattr(function, "__module__", ""))
    for part in getattr(function, "__qualname__", "<none>").split("."):
        named = getattr(named, part, None)
    return named if getattr(named, "_function", named) is function else None


def _unpickled(function: Any, options: Options, instance: Layer | None) -> StaticFunction:
    function = function._function if type(function) is StaticFunction else function
    return StaticFunction(function, options, instance)
