"""A formula declines on purpose, and its faults show."""

import paddle
import pytest

import oarlock
from oarlock.ops.formulas import op_def


def host_calls(function, *args):
    report = oarlock.explain(function, *args)
    assert len(report.graphs) == 1
    assert not report.breaks
    assert oarlock.to_static(function)(*args).tolist() == function(*args).tolist()
    return [x.name for x in report.host_calls]


@pytest.mark.parametrize("fault", [lambda x: len(3), lambda x: 2.0**9999], ids=["type", "overflow"])
def test_fault_of_a_formula_shows(monkeypatch, fault):
    monkeypatch.setattr(op_def("tanh"), "formula", fault)
    with pytest.raises(oarlock.ConversionError, match="compiling raised"):
        oarlock.to_static(lambda x: x.tanh())(paddle.ones([2]))


def test_fault_of_a_shape_rule_shows(monkeypatch):
    monkeypatch.setattr(op_def("tanh"), "shape_rule", lambda x: len(3))
    with pytest.raises(oarlock.ConversionError, match="compiling raised TypeError"):
        oarlock.to_static(lambda x: x.tanh(), [paddle.static.InputSpec([None])])(paddle.ones([2]))


def test_arguments_without_a_parameter_are_declined(monkeypatch):
    monkeypatch.setattr(op_def("tril"), "formula", lambda x: x)
    assert host_calls(lambda x: paddle.tril(x, 1), paddle.ones([3, 3])) == ["tril"]


def test_operands_that_a_primitive_refuses_are_declined():
    x = paddle.ones([2, 2], "int32")
    assert host_calls(lambda x: x @ x, x) == ["Tensor.__matmul__"]
    assert host_calls(lambda x: paddle.clip(x, 0, 2**40), x) == ["clip"]


def test_name_is_no_argument_of_a_formula():
    x = paddle.ones([2])
    assert not host_calls(lambda x: paddle.allclose(x, x, 1e-5, 1e-8, False, "same"), x)
