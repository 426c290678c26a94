"""Runs a program eagerly and compiled, and compares all that can be seen of the two."""

import contextlib
import copy
import io
import types

import numpy as np
import paddle

import oarlock
from oarlock.api.explaining.report import report_of


def tensor(*values, dtype="float32"):
    return paddle.to_tensor(np.array(values[0] if len(values) == 1 else values, dtype))


def ramp(*shape):
    return paddle.to_tensor(np.sin(np.arange(np.prod(shape, dtype=int))).reshape(shape), "float32")


def described(value, depth=0):
    """Plain data that is equal for values that a program could not tell apart."""
    if depth > 8:
        return "..."
    if isinstance(value, paddle.Tensor):
        return "Tensor", str(value.dtype), list(value.shape), _Close(value.numpy())
    if isinstance(value, np.ndarray | float):
        return type(value).__name__, _Close(np.array(value))
    if isinstance(value, BaseException):
        return type(value).__name__, described(value.__cause__), described(value.__context__)
    if isinstance(value, dict):
        return type(value).__name__, [(k, described(v, depth + 1)) for k, v in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(item, depth + 1) for item in value]
    if isinstance(value, type | types.FunctionType):
        return value.__name__
    if hasattr(value, "__dict__"):
        return type(value).__name__, described(vars(value), depth + 1)
    return type(value).__name__, copy.copy(value)


class _Close:
    def __init__(self, array):
        self.array = array

    def __eq__(self, other):
        return self.array.shape == other.array.shape and np.allclose(
            self.array, other.array, 1e-4, 1e-5, equal_nan=True
        )

    def __repr__(self):
        return repr(self.array.tolist())


def observed(run, args):
    args = copy.deepcopy(args)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = run(*args)
        except oarlock.ConversionError:
            raise
        except Exception as error:
            result = error
    return described(result), printed.getvalue(), described(args)


def agrees(function, *calls, graphs=1, breaks=(), fallbacks=(), **options):
    """Also asserts how many graphs all the calls took, and the names of their breaks."""
    compiled = oarlock.to_static(function, **options)
    for args in calls:
        assert observed(compiled, args) == observed(function, args)
    report = report_of(compiled._engine)
    assert {cause.name for cause in report.breaks} == {*breaks, *fallbacks}, report
    assert graphs is None or len(report.graphs) == graphs, report
    return report
