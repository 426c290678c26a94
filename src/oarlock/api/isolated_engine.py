"""Prepares one call on an engine of its own, which leaves the function's cache as it is."""

import builtins
from typing import Any

from paddle.nn import Layer

from oarlock.api.conversion import to_static
from oarlock.api.engine import Engine
from oarlock.api.observer import Observer
from oarlock.api.static_function import StaticFunction
from oarlock.host.modes import refuse_static_mode
from oarlock.runtime.program import Backend


class CallTarget:
    """A Layer or a function, compiled or not. Its call is `function(*bound, *args, **kwargs)`."""

    def __init__(self, callable: Any) -> None:
        if isinstance(callable, type) or not builtins.callable(callable):
            kind = "a class" if isinstance(callable, type) else type(callable).__name__
            raise TypeError(f"callable must be a Layer or a function, not {kind}")
        refuse_static_mode("a compiled call")
        is_layer = isinstance(callable, Layer)
        target = callable.forward if is_layer else callable
        self.compiled = target if isinstance(target, StaticFunction) else to_static(target)
        # A Layer's hooks are part of its call.
        self.function = type(callable).__call__ if is_layer else self.compiled._function
        self.name = type(callable).__name__ if is_layer else self.compiled._engine.name
        instance = callable if is_layer else self.compiled.class_instance
        self.bound = () if instance is None else (instance,)

    def engine(self, observer: Observer, backend: Backend | None = None) -> Engine:
        options = self.compiled._options
        engine = Engine(
            self.compiled._engine.spec, backend or options.backend, False, options.freeze
        )
        engine.name, engine.observer = self.name, observer
        return engine

    def engines_in_use(self) -> dict[str, Engine]:
        """The function's engine, and those of the compiled sublayers of its Layer."""
        engines = {self.name: self.compiled._engine}
        for layer in self.bound:
            for name, inner in layer.named_sublayers() if isinstance(layer, Layer) else ():
                if isinstance(inner.forward, StaticFunction):
                    engines[f"{self.name}.{name}"] = inner.forward._engine
        return engines
