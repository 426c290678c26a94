"""Compiled calls under static mode and under `FLAGS_check_nan_inf`."""

import contextlib

import paddle
import pytest
from paddle.static import InputSpec

import oarlock
from oarlock.host import modes
from oarlock.ops.inference import probing


@contextlib.contextmanager
def static_mode():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            yield
    finally:
        paddle.disable_static()


def check_nan(is_on):
    paddle.set_flags({"FLAGS_check_nan_inf": is_on})


@pytest.fixture(autouse=True)
def unchecked_afterwards():
    yield
    check_nan(False)


@pytest.mark.parametrize(
    "run", [lambda f, x: f(x), oarlock.explain, oarlock.verify], ids=["call", "explain", "verify"]
)
def test_eager_tensor_in_static_mode_is_refused(run):
    compiled, x = oarlock.to_static(lambda x: x * 2), paddle.ones([2])
    for _ in range(2):
        with static_mode(), pytest.raises(RuntimeError, match="needs dynamic mode"):
            run(compiled, x)
        assert compiled(x).tolist() == [2, 2]
    assert len(compiled._engine.compilations) == 1


def test_static_value_gets_its_ops():
    with static_mode():
        y = oarlock.to_static(lambda x: x.tanh())(paddle.static.data("x", [2]))
        assert y.get_defining_op().name() == "pd_op.tanh"


def test_program_is_inspected_in_static_mode():
    compiled = oarlock.to_static(lambda x: x.tanh(), [InputSpec([2])])
    with static_mode():
        assert "tanh" in repr(compiled.concrete_program.main_program)


def test_static_mode_within_a_call():
    def function(x):
        y = x + 1
        with static_mode():
            z = paddle.ones([2]) * 2
        return (y * 2).tolist(), type(z)

    assert oarlock.to_static(function)(paddle.ones([2])) == function(paddle.ones([2]))


@pytest.mark.parametrize("by_name", [False, True])
def test_nan_check_sees_a_nan_that_no_result_shows(monkeypatch, by_name):
    if by_name:
        monkeypatch.setattr(modes, "_nan_check", modes._NanCheckByName())
    compiled, x = oarlock.to_static(lambda x: x.log().isnan()), -paddle.ones([2])
    assert compiled(x).all()
    check_nan(True)
    with pytest.raises(RuntimeError, match=r"NAN or INF.*op=log"):
        compiled(x)
    check_nan(False)
    assert compiled(x).all()
    assert len(compiled._engine.compilations) == 1
    assert [x.name for x in compiled._engine.fallbacks] == ["nan-check"]


def test_nan_check_that_the_call_turns_on():
    def function(x):
        check_nan(True)
        return x.log()

    with pytest.raises(RuntimeError, match="NAN or INF"):
        oarlock.to_static(function)(-paddle.ones([2]))


def test_nan_check_in_the_backward_pass():
    x = paddle.to_tensor([0.0], stop_gradient=False)
    check_nan(True)
    loss = oarlock.to_static(lambda x: x.sqrt() * 0)(x)
    with pytest.raises(RuntimeError, match=r"NAN or INF.*op=sqrt_grad"):
        loss.backward()


def test_nan_check_in_saving_and_in_a_loaded_model(tmp_path, capfd):
    probing.outcomes.clear()
    check_nan(True)
    oarlock.save(lambda x: paddle.atanh(x), tmp_path / "m", [InputSpec([None])])
    assert "PRECISION" not in "".join(capfd.readouterr())
    with pytest.raises(RuntimeError, match="NAN or INF"):
        oarlock.load(tmp_path / "m")(paddle.ones([2]))
