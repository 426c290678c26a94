"""Makes one call many times from the same state, and notes all that each run does."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from oarlock.api.isolated_engine import CallTarget
from oarlock.api.verifying.comparing import Elements, gradient_elements, probe_loss
from oarlock.api.verifying.reach import Binding, reach
from oarlock.api.verifying.snapshots import Snapshot, drop_gradient, is_tensor, unused
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, layout

Runner = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
GRADIENT, RAISED = "the gradient of ", "what is raised"
_BACKWARD = "the backward pass"
_FRACTION = re.compile(r"\s*-?\d+\.\d*(e[-+]\d+)?\s*")


@dataclass
class Outcome:
    values: dict[str, Elements | str] = field(default_factory=dict)  # By what the user calls them.
    tensors: dict[str, Any] = field(default_factory=dict)  # Those that are among the values.
    error: Exception | None = None

    def note(self, roots: Mapping[str, Any]) -> None:
        for path, value in reach(roots):
            if type(value) is Binding or value is ABSENT:
                continue
            name = unused(f"`{path}`", self.values)
            self.values[name] = _comparable(value)
            if is_tensor(value):
                self.tensors[name] = value
                self.values[f"`stop_gradient` of {name}"] = str(value.stop_gradient)
                if value.is_leaf and value.grad is not None:
                    self.values[f"`grad` of {name}"] = gradient_elements(value, value.grad)


def _comparable(value: Any) -> Elements | str:
    cls = type(value)
    is_numeric = (cls is np.ndarray or issubclass(cls, np.generic)) and value.dtype.kind in "biufc"
    if is_numeric or cls is float or is_tensor(value):
        return Elements.of(value)
    if value is None or cls in (bool, str, bytes, complex):
        return repr(value)
    if cls is int:
        return repr(value) if value.bit_length() < 256 else hex(value)
    if cls is set and all(type(item) in kinds.SCALARS for item in value):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    items = value if cls is tuple else layout.items_of(value)
    return f"a {cls.__name__}" + ("" if items is None else f" of {len(items)}")


def run_eagerly(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Trials:
    def __init__(self, subject: CallTarget, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.subject = subject
        # An argument that is on the tape is cut from it, so that no run goes back past the call.
        self._cuts = {id(x): _cut(x) for x in (*args, *kwargs.values()) if _is_taped(x)}
        self._args, self._kwargs = (*subject.bound, *args), kwargs
        self.snapshot = Snapshot(self._roots(*self._arguments(lambda cut: cut)))
        self._sources = {
            path: x for path, x in self.snapshot.tensors.items() if not x.stop_gradient
        }
        self._has_tape = True  # Unless the call has a backward pass of its own, which frees it.

    def _arguments(self, use: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = {key: use(cut) for key, cut in self._cuts.items()}
        args = tuple(leaves.get(id(x), x) for x in self._args)
        return args, {name: leaves.get(id(x), x) for name, x in self._kwargs.items()}

    def _roots(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = ["self"] * len(self.subject.bound) + self.subject.compiled._engine.spec.args_name
        roots = {names[i] if i < len(names) else f"args[{i}]": x for i, x in enumerate(args)}
        return roots | kwargs | {f"{self.subject.name}()": self.subject.function}

    def first(self) -> Outcome:
        """The eager run that the others are held against."""

        def watched(*call: Any) -> Any:
            with self._watching_gradients():
                return run_eagerly(*call)

        outcome = self.run(watched)
        if outcome.values.get(_BACKWARD) == "an error":  # There is nothing to compare with.
            del outcome.values[_BACKWARD]
            self._has_tape = False
        return outcome

    @contextlib.contextmanager
    def _watching_gradients(self) -> Iterator[None]:
        """Notes whether the call goes backward. A second pass through a PyLayer is fatal."""

        def hook(grad: Any) -> None:
            self._has_tape = False

        handles = [x.register_hook(hook) for x in self._sources.values()]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def run(self, runner: Runner, jitter: np.random.Generator | None = None) -> Outcome:
        outcome = Outcome()
        with self.snapshot.restored(), contextlib.redirect_stdout(io.StringIO()) as printed:
            if jitter is not None:
                self.snapshot.jitter(jitter)
            args, kwargs = self._arguments(lambda cut: cut.clone())
            try:
                result = runner(self.subject.function, args, dict(kwargs))
            except Exception as error:
                result, outcome.error = None, error
            error_name = outcome.error and type(outcome.error).__name__
            outcome.values[RAISED] = error_name or "nothing"
            outcome.note({"result": result})
            outcome.note(self._roots(args, kwargs))
            outcome.values["what is printed"] = repr(_FRACTION.sub("#", printed.getvalue()))
            outcome.values["the next random number"] = str(paddle.randint(0, 2**30, []).item())
            if self._has_tape:
                outcome.values |= self._gradients(outcome.tensors)
        return outcome

    def _gradients(self, tensors: Mapping[str, Any]) -> dict[str, Elements | str]:
        sources = list(self._sources.values())
        older = set(map(id, sources))
        loss = probe_loss({name: x for name, x in tensors.items() if id(x) not in older})
        if loss is None or not sources:
            return {}
        try:
            if all(x.is_leaf for x in sources):
                for source in sources:
                    drop_gradient(source)
                loss.backward()
                grads = [x.grad for x in sources]
            else:  # The state holds a part of an earlier tape, which has to stay as it is.
                grads = paddle.grad(loss, sources, retain_graph=True, allow_unused=True)
        except Exception:
            return {_BACKWARD: "an error"}
        by_path = zip(self._sources, map(gradient_elements, sources, grads), strict=True)
        return {_BACKWARD: "no error"} | {f"{GRADIENT}`{path}`": x for path, x in by_path}


def _is_taped(value: Any) -> bool:
    return is_tensor(value) and not value.stop_gradient and not value.is_leaf


def _cut(tensor: Any) -> Any:
    leaf = tensor.detach().clone()
    leaf.stop_gradient = False
    return leaf
