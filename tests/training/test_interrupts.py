"""What a signal handler raises comes out of a backward pass as it is."""

import functools
import operator
import signal
from _thread import interrupt_main

import paddle
import pytest
from harness.comparing import same
from harness.twins import check_native, leaf

import oarlock
from oarlock.host import eager, tape


class Deadline(Exception):
    def __init__(self, *, seconds):
        self.seconds = seconds


@pytest.fixture(params=[KeyboardInterrupt(), SystemExit(3), Deadline(seconds=5)], ids=repr)
def error(request):
    def handler(*_):
        raise request.param

    old = signal.signal(signal.SIGINT, handler)
    yield request.param
    signal.signal(signal.SIGINT, old)


@functools.cache
def compiled_sine():
    return oarlock.to_static(lambda x: x.sin(), full_graph=True)


def interrupting_hook():
    """It has no Python frame, so the signal waits for the next callback."""
    return functools.partial(next, map(interrupt_main, [signal.SIGINT]))


@pytest.mark.parametrize("asks_paddle_grad", [False, True])
def test_a_signal_that_arrives_before_the_node(error, asks_paddle_grad):
    x = leaf(3)
    y = compiled_sine()(x)
    hook = y._register_grad_hook(interrupting_hook())
    with pytest.raises(type(error)) as raised:
        paddle.grad(y, x, retain_graph=True) if asks_paddle_grad else y.backward(retain_graph=True)
    assert raised.value is error and paddle.is_grad_enabled()
    y._remove_grad_hook(hook)
    y.backward()
    same(x.grad, x.cos())
    check_native(compiled_sine())


def test_a_signal_that_arrives_right_after_the_node(error, monkeypatch):
    """The node has lost its context by then, and the next pass would kill the process."""
    x, keep = leaf(3), tape._keep
    y = compiled_sine()(x)

    def interrupt(ctx):
        monkeypatch.setattr(tape, "_keep", keep)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(tape, "_keep", interrupt)
    with pytest.raises(type(error)):
        y.backward(retain_graph=True)
    y.backward()
    same(x.grad, x.cos())


def test_a_signal_that_arrives_as_a_node_is_freed(error):
    results = [compiled_sine()(leaf(3))]
    with pytest.raises(type(error)):
        list(map(operator.call, [interrupt_main, results.clear]))
        signal.getsignal(signal.SIGINT)


def test_paddle_grad_through_a_freed_graph_raises_eagers_error():
    for run in (paddle.sin, compiled_sine()):
        y = run(x := leaf(3))
        y.backward()
        with pytest.raises(SystemError):
            paddle.grad(y, x)


def test_a_nan_check_that_starts_between_the_passes():
    y = compiled_sine()(leaf(3))
    seed = paddle.full([3], float("nan"))
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        with pytest.raises(RuntimeError, match="NAN or INF"):
            y.backward(seed)
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})


def test_a_signal_that_arrives_as_the_forward_pass_starts(error, monkeypatch):
    x, set_mode = leaf(3), eager.set_grad_enabled
    compiled_sine()(x)

    def interrupt(is_enabled):
        set_mode(is_enabled)
        if not is_enabled:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(eager, "set_grad_enabled", interrupt)
    with paddle.enable_grad():
        with pytest.raises(type(error)):
            compiled_sine()(x)
        assert paddle.is_grad_enabled()
