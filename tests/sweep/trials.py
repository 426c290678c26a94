"""Compares one example, compiled, with eager. A wrong answer is an AssertionError."""

import contextlib
import re

import numpy as np
import paddle
from staging import Staged, flat, seed

import oarlock
from oarlock.api.explaining.report import report_of

UNDEFINED = re.compile(
    r"\b(empty|empty_like|new_empty|resize_)\("
    r"|data_ptr|compat\.seed|sample_neighbors|khop_sampler"  # Addresses, and fresh entropy.
    r"|pca_lowrank"  # Rounding decides the sign of a vector in the null space.
    r"|hsigmoid_loss\("  # One of its labels is out of range, so it reads beyond the weights.
)
"""Eager differs from itself on these, so only the types of their results compare."""

ILL_CONDITIONED = re.compile(r"tanh\.inverse\(")
"""These turn one rounding of float32 into an error of a thousandth."""

WRONG_GRADIENTS = {
    f"paddle.{name}"
    for name in ("group_norm", "linalg.vector_norm", "reshape", "squeeze", "unsqueeze")
}
"""docs/reference/differences.md lists these faults of eager."""

REFUSALS = re.compile("The inputs were zeros|the model needs")
"""The errors by which a saved model says that a size from data is not as it was traced."""


class NoReference(Exception):
    """Eager gives nothing to compare with."""


def _is_tensor(value):
    return isinstance(value, paddle.Tensor)


def _is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def _observed(value):
    """Its type, and its elements if it has any."""
    if _is_tensor(value):
        kind = str(value.dtype), list(value.shape), value.is_dense()
        value = value.to_dense() if value.is_sparse() else value
        if not value._is_initialized():
            return kind, None
        is_half = value.dtype in (paddle.bfloat16, paddle.float16)
        return kind, (value.astype("float32") if is_half else value).numpy()
    if isinstance(value, np.ndarray | np.number | int | float | complex):
        return (type(value).__name__, np.shape(value)), np.array(value)
    return type(value).__name__, None


def _snapshot(nest):
    return [_observed(value) for value in flat(nest)]


def _varied(tensors):
    """Other elements, with the signs, order and definiteness that an op may need."""
    with paddle.no_grad():
        others = [x * 0.75 if _is_inexact(x) else x.clone() for x in tensors]
    for x, other in zip(tensors, others, strict=True):
        other.stop_gradient = x.stop_gradient
    return others


def _copies(tensors):
    return [x.detach().clone() for x in tensors]


def _layers(function):
    return [x for x in function.__globals__.values() if isinstance(x, paddle.nn.Layer)]


def _weights(function):
    return list({id(x): x for layer in _layers(function) for x in layer.parameters()}.values())


class Trials:
    """Each trial gives a verdict. `announce` learns whose code is running."""

    def __init__(self, example, announce):
        self.name, self.announce = example.name, announce
        self.is_defined = not UNDEFINED.search(example.source)
        self.tolerance = 1e-2 if ILL_CONDITIONED.search(example.source) else 1e-4
        # A file leaves out a draw that nothing uses, so later ones get other numbers.
        self.has_unused_draws = bool(re.search(r"sample\(.*\)\.shape", example.source))
        with self._eagerly():
            self.staged = Staged(example)

    @contextlib.contextmanager
    def _eagerly(self):
        self.announce("eager")
        try:
            yield
        except Exception as error:
            raise NoReference(f"{type(error).__name__}: {error}") from error
        self.announce("oarlock")

    def _compare(self, got, expected):
        for (kind, ours), (wanted, theirs) in zip(got, expected, strict=True):
            assert kind == wanted, f"{kind} is not {wanted}"
            if theirs is None or not self.is_defined:
                continue
            if theirs.dtype.kind not in "fc":
                np.testing.assert_array_equal(ours, theirs)
                continue
            tolerance = 1e-2 if "float16" in kind[0] else self.tolerance
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale / 10)

    def _agree(self, run, wrap=lambda function: function):
        """Gives `run` an instance of the example eagerly, and then a compiled one."""
        with self._eagerly():
            function, tensors = self.staged.instance()
            expected = run(wrap(function), tensors, _weights(function))

        def compiled_run(backend):
            function, tensors = self.staged.instance()
            compiled = oarlock.to_static(wrap(function), backend=backend)
            return run(compiled, tensors, _weights(function)), compiled._engine

        got, engine = compiled_run("native")
        self._compare(got, expected)
        return report_of(engine)

    def values(self):
        counts = []

        def thrice(function, tensors, weights):
            seen = []
            for number in range(3):
                seed(number)
                try:
                    seen += _snapshot([function(*tensors), tensors, weights])
                except (LookupError, ValueError, AttributeError) as error:
                    if not number:
                        raise
                    return [*seen, _observed(error)]  # The example has used up its layers.
                if isinstance(function, oarlock.StaticFunction):
                    counts.append(len(function._engine.compilations))
                tensors = _varied(tensors)
            return seen

        report = self._agree(thrice)
        # An example may switch the mode of its layer, so only its third call is like its second.
        if report.graphs and not report.breaks and len(counts) > 2:
            assert counts[2] == counts[1], "the third call was compiled anew"
        if len(counts) < 3:  # That the second call raises is no break of the example's.
            report.breaks[:] = [cause for cause in report.breaks if cause.name != "raises"]
        return _outcome(report) | {"host_calls": sorted({x.name for x in report.host_calls})}

    def gradients(self):
        """Many examples show their op on integers. The first input, or all, then become floats."""
        if self.name in WRONG_GRADIENTS:
            raise NoReference("eager's gradient is wrong")
        for count in (0, 1):
            with contextlib.suppress(NoReference):
                return self._gradients(count)
        return self._gradients(None)

    def _gradients(self, floats):
        def backward(function, tensors, weights):
            tensors = _copies(tensors)
            tensors[:floats] = [
                x if _is_inexact(x) else x.astype("float32") for x in tensors[:floats]
            ]
            for x in filter(_is_inexact, tensors):
                x.stop_gradient = False
            seed(0)
            results = [x for x in flat(function(*tensors)) if _is_tensor(x)]
            results = [x.to_dense() if x.is_sparse() else x for x in results]
            taped = [x for x in results if _is_inexact(x) and not x.stop_gradient]
            if not taped:
                raise ValueError("nothing has a gradient")
            seen = _snapshot(results)
            sum(map(_weighted_sum, taped)).backward()
            leaves = [x for x in (*tensors, *weights) if not x.stop_gradient]
            if any(x.grad is not None and x.grad.shape != x.shape for x in leaves):
                raise ValueError("a gradient has another shape than its tensor")
            return seen + _snapshot([x.detach() * 0 if x.grad is None else x.grad for x in leaves])

        def on_copies(function):  # A leaf cannot be written in place.
            return lambda *tensors: function(*[x.clone() for x in tensors])

        return _outcome(self._agree(backward, on_copies))

    def sizes(self):
        """With every size a symbol, kernels are also probed at sizes that the example lacks."""

        def free(function, tensors, weights):
            if not any(x.ndim for x in tensors):
                raise ValueError("no input has a size")
            for x in tensors:
                oarlock.marker.dynamic_dims(x, list(range(x.ndim)))
            seed(0)
            return _snapshot([function(*tensors), tensors])

        return _outcome(self._agree(free))

    def _deployed(self):
        function, tensors = self.staged.instance()
        for layer in _layers(function):
            layer.eval()
        return function, tensors

    def saved(self):
        with self._eagerly():
            function, tensors = self._deployed()
            arguments = _varied(_copies(tensors))
            seed(0)
            expected = _snapshot(_tensors_of(function, *_copies(arguments)))
            if not expected:
                raise ValueError("no result is a tensor")
            twin, _ = self._deployed()
        specs = [paddle.static.InputSpec(x.shape, x.dtype) for x in tensors]
        try:
            oarlock.save(lambda *inputs: _tensors_of(twin, *inputs), "model", specs)
            loaded = oarlock.load("model")
            seed(0)
            got = _snapshot(loaded(*arguments))
        except oarlock.ConversionError as refusal:
            return {"verdict": "refused", "detail": refusal.cause.reason}
        except Exception as error:
            if not REFUSALS.search(" ".join([str(error), *getattr(error, "__notes__", ())])):
                raise
            return {"verdict": "refused", "detail": str(error)}
        self._compare(got, _types_of(expected) if self.has_unused_draws else expected)
        return {"verdict": "whole"}


def _types_of(snapshot):
    return [(kind, None) for kind, _ in snapshot]


def _tensors_of(function, *tensors):
    return [x for x in flat(function(*tensors)) if _is_tensor(x)]


def _weighted_sum(x):
    x = x.real() + 2 * x.imag() if x.is_complex() else x
    weights = np.cos(np.arange(int(x.size))).reshape(x.shape)
    return (x.astype("float64") * paddle.to_tensor(weights)).sum()


def _outcome(report):
    verdict = f"breaks: {report.breaks[0].name}" if report.breaks else "whole"
    return {"verdict": verdict, "detail": "; ".join(x.reason for x in report.breaks[:3])}
