"""Ctrl-C during native code, and a fork while other threads hold locks."""

import functools
import os
import signal
import subprocess
import sys
import threading

import llvmlite.binding as llvm
import paddle
import pytest
from harness.forks import exit_code

import oarlock
from oarlock import locks
from oarlock.ops.inference.probing import Probe

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_ctrl_c_stops_a_long_call_that_has_then_changed_nothing():
    weight, calls = paddle.eye(1024), paddle.zeros([1])

    @oarlock.to_static(input_spec=[paddle.static.InputSpec([None, 1024])], full_graph=True)
    def deep(x):
        calls.add_(paddle.ones([1]))
        for _ in range(100):
            x = paddle.tanh(x @ weight)
        return x

    deep(paddle.ones([2, 1024]))
    x, before = paddle.ones([4096, 1024]), signal.getsignal(signal.SIGVTALRM)
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            deep(x)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert calls.item() == 1


def entry_code(function, *args):
    (graph,) = oarlock.explain(function, *args).graphs
    return graph.llvm_ir


def test_signals_wait_from_the_first_write_to_an_input():
    def update(*weights):
        for weight in weights:
            weight.scale_(0.5)

    weights = [paddle.ones([300, 400 + i]) for i in range(3)]
    before, after = entry_code(update, *weights).split("call i64 @oarlock_poll(")
    assert "call i64 @oarlock_parallel_for(" not in before
    assert after.count("call i64 @oarlock_parallel_for(") == 3


def test_tiny_call_does_not_look_for_signals():
    assert "oarlock_poll" not in entry_code(lambda x: x.tanh().sum(), paddle.ones([8]))


def test_child_does_not_wait_for_a_compilation_of_its_parent():
    @oarlock.to_static(full_graph=True)
    def function(x):
        return x.reshape([-1, 11, 13]) * 3

    held = [locks.ForkSafeLock(), getattr(Probe.operands, "lock", threading.RLock())]
    is_holding, is_done = threading.Event(), threading.Event()

    def hold():
        with held[0], held[1]:
            is_holding.set()
            is_done.wait()

    def work():
        with held[0]:
            function(paddle.ones([143]))

    (thread := threading.Thread(target=hold)).start()
    is_holding.wait()
    try:
        assert exit_code(work) == 0
    finally:
        is_done.set()
        thread.join()


@pytest.mark.parametrize("lock", [llvm.ffi.lib._lock, locks.delaying_fork], ids=["llvm", "probe"])
def test_fork_waits_for_work_that_must_not_be_half_done(lock):
    is_holding = threading.Event()

    def hold():
        with lock:
            is_holding.set()
            threading.Event().wait(0.1)

    (thread := threading.Thread(target=hold)).start()
    is_holding.wait()
    compiled = oarlock.to_static(lambda x: x * 3)
    assert exit_code(functools.partial(compiled, paddle.ones([17, 19]))) == 0
    thread.join()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps what Paddle overwrites")
def test_threads_may_be_set_as_a_list():
    program = "import paddle, oarlock; print(oarlock.get_num_threads())"
    env = os.environ | {"OMP_NUM_THREADS": "4,2"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, check=True)
    assert done.stdout.split()[-1] == b"4"
