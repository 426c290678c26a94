"""Whether two values are the same, up to rounding. Elements are copied as `verify` copies them.

`verify` allows more rounding than these tests do, so each comparison names its tolerance.
"""

import copy
import dataclasses
import types

import numpy as np
import paddle

from oarlock.api.verifying.comparing import Elements


def assert_close(got, wanted, rtol, atol=None, where=""):
    """Of two tensors or arrays. Their types and their integers must be equal."""
    got, wanted = (x if type(x) is Elements else Elements.of(x) for x in (got, wanted))
    assert got.type == wanted.type, f"{where}: a {got.type} where eager gives a {wanted.type}"
    if wanted.array.dtype.kind in "fc":
        atol = rtol if atol is None else atol
        np.testing.assert_allclose(got.array, wanted.array, rtol, atol, err_msg=where)
    else:
        np.testing.assert_array_equal(got.array, wanted.array, where)


def same(got, wanted, tolerance=1e-4, atol=None, where=""):
    """Of tensors, arrays and plain values, or nested sequences of them."""
    if isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), where
        for pair in zip(got, wanted, strict=True):
            same(*pair, tolerance, atol, where)
        return
    is_tensor = isinstance(wanted, paddle.Tensor)
    assert isinstance(got, paddle.Tensor) == is_tensor, f"{where}: {got}, eager has {wanted}"
    if is_tensor or isinstance(wanted, np.ndarray):
        assert_close(got, wanted, tolerance, atol, where)
    else:
        assert got == wanted, f"{where}: {got}, eager has {wanted}"


class Snapshot:
    """A copy of a value. Two are equal if a program could tell them apart only by rounding."""

    def __init__(self, value, depth=0):
        self.kind = "Tensor" if isinstance(value, paddle.Tensor) else type(value).__name__
        if depth > 10:
            self.content = "..."
        elif isinstance(value, paddle.Tensor | np.ndarray | float):
            self.content = Elements.of(value)
        elif isinstance(value, type | types.FunctionType):
            self.content = value.__name__
        elif (parts := _parts(value)) is not None:
            self.content = {key: Snapshot(part, depth + 1) for key, part in parts.items()}
        else:
            self.content = copy.copy(value)

    def assert_same(self, wanted, rtol=1e-4, atol=1e-5, where=""):
        assert self.kind == wanted.kind, f"{where}: a {self.kind} where eager gives a {wanted.kind}"
        got, wanted = self.content, wanted.content
        if type(wanted) is Elements:
            assert_close(got, wanted, rtol, atol, where)
        elif type(wanted) is dict:
            assert list(got) == list(wanted), f"{where}: keys {list(got)}, eager has {list(wanted)}"
            for key in wanted:
                got[key].assert_same(wanted[key], rtol, atol, f"{where}[{key!r}]")
        else:
            assert got == wanted, f"{where}: {got!r}, eager gives {wanted!r}"

    def __eq__(self, wanted):
        try:
            self.assert_same(wanted)
        except AssertionError:
            return False
        return True

    def __repr__(self):
        return f"{self.kind}({self.content!r})"


def _parts(value):
    if isinstance(value, BaseException):
        return {"cause": value.__cause__, "context": value.__context__}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if hasattr(value, "__dict__"):
        return vars(value)
    return fields_of(value) if dataclasses.is_dataclass(value) else None


def fields_of(instance):
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
