"""A failed allocation is a MemoryError, after which the function works as before.

The cases limit the address space, so they run in a process of their own, as this file's script.
"""

import contextlib
import os
import resource
import subprocess
import sys

import numpy as np
import paddle
import pytest
from graphs import native, trace

import oarlock
from oarlock.api import cache
from oarlock.api.explaining.report import report_of
from oarlock.ops import primitives as p

SIDE = 3000  # A square takes 36 MB, which the C library maps on its own.


def mapped_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[0]) * resource.getpagesize()


@contextlib.contextmanager
def short_of_memory(megabytes=24):
    """So many are left, once the freed buffers that oarlock keeps are used up."""
    size, before, hoard = mapped_bytes(), resource.getrlimit(resource.RLIMIT_AS), []
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**20, before[1]))
    try:
        with contextlib.suppress(MemoryError):
            while True:
                hoard.append(take_4_megabytes(ONE))
        resource.setrlimit(resource.RLIMIT_AS, (size + megabytes * 2**20, before[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def fails(function, *args):
    with short_of_memory(), pytest.raises(MemoryError):
        function(*args)


def assert_whole(function, host_calls=0):
    report = report_of(function._engine)
    assert (len(report.graphs), len(report.host_calls), report.breaks) == (1, host_calls, [])


def outer(x):
    return x.unsqueeze(1) * x


def a_result_and_the_first_call():
    function, x = oarlock.to_static(outer), paddle.full([SIDE], 2.0)
    for _ in range(2):
        fails(function, x)
        assert function(x)[-1, -1] == 4
        assert_whole(function)


def no_room_for_llvm():
    function = oarlock.to_static(lambda x: x + 1)
    with short_of_memory(4):
        assert function(ONE) == 2
    assert function.get_traced_count() == 0
    assert function(ONE) == 2
    assert_whole(function)


def a_temporary_of_free_size():
    spec = [paddle.static.InputSpec([None])]
    function = oarlock.to_static(lambda x: outer(x).cumsum(0).cumsum(1).max(), spec)
    assert function(paddle.ones([5])) == 25
    fails(function, paddle.ones([SIDE]))
    assert function(paddle.ones([6])) == 36
    assert_whole(function)


def the_arena():
    def products(x):
        square = p.matmul(x, p.reshape(x, [64, SIDE]))
        return p.matmul(square, x)

    x = np.ones((SIDE, 64), "float32")
    run = native(trace(products, x))
    fails(run, x := paddle.to_tensor(x))
    assert run(x)[0][0, 0] == 64 * SIDE


def a_growing_list():
    def collect(x, count, is_fresh):
        items = [x]
        while count > 0:
            items.append(items[-1] + 1 if is_fresh else x)
            count = count - 1
        return items[-1] + len(items)

    x = paddle.zeros([100])
    for is_fresh in (True, False):  # The items fill the memory, or the list itself does.
        function = oarlock.to_static(collect)
        assert function(x, paddle.to_tensor(2), is_fresh)[0] == 3 + 2 * is_fresh
        fails(function, x, paddle.to_tensor(10**9), is_fresh)
        assert function(x, paddle.to_tensor(3), is_fresh)[0] == 4 + 3 * is_fresh
        assert_whole(function)


def a_host_call():
    function, x = oarlock.to_static(lambda x: paddle.lgamma(x).max()), paddle.ones([SIDE, SIDE])
    assert function(x) == 0
    fails(function, x)
    assert function(x) == 0
    assert_whole(function, host_calls=1)


def scratch_and_threads():
    """The caller does the part of a worker that cannot start, or that gets no scratch."""
    spec = [paddle.static.InputSpec([8, None])]
    function = oarlock.to_static(lambda x: paddle.topk(x, 2**15)[0].min(1), spec)
    x = paddle.arange(2**21, dtype="float32").tile([8, 1])
    oarlock.set_num_threads(2)
    assert function(x[:, : 2**16].clone()).tolist() == [2**15] * 8
    fails(function, x)
    oarlock.set_num_threads(1)
    assert function(x).tolist() == [2**21 - 2**15] * 8
    oarlock.set_num_threads(8)
    with short_of_memory():
        assert function(x).tolist() == [2**21 - 2**15] * 8
    oarlock.set_num_threads(1)
    assert_whole(function)


def the_backward_pass():
    function, x = oarlock.to_static(lambda x: (x * x).sum()), paddle.ones([SIDE, SIDE])
    x.stop_gradient = False
    function(x).backward()
    x.clear_gradient(False)
    fails(function(x).backward)
    fails(paddle.grad, y := function(x), x)
    assert sys.gettrace() is None
    y.backward()
    assert x.grad[-1, -1] == 2
    assert_whole(function)


def the_freed_buffers_that_are_kept():
    function, x = oarlock.to_static(outer), paddle.ones([SIDE])
    results = [function(x) for _ in range(10)]
    held = mapped_bytes()
    del results
    assert held - mapped_bytes() >= 10 * 4 * SIDE**2 - 2**28


CASES = [
    a_result_and_the_first_call,
    no_room_for_llvm,
    a_temporary_of_free_size,
    the_arena,
    a_growing_list,
    a_host_call,
    scratch_and_threads,
    the_backward_pass,
    the_freed_buffers_that_are_kept,
]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_function_works_after_each_kind_of_allocation_has_failed():
    settings = os.environ | {"OARLOCK_CHECKED": "1"}  # Guard pages would use up the mappings.
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, env=settings)
    assert done.stdout.split() == [case.__name__ for case in CASES], done.stderr


def test_a_call_runs_eagerly_if_the_compiler_finds_no_memory(monkeypatch):
    def starved(*_):
        raise MemoryError

    function = oarlock.to_static(outer, full_graph=True)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "compile_graph", starved)
        assert function(paddle.ones([2])).sum() == 4
    assert function(paddle.ones([2])).sum() == 4
    assert_whole(function)


if __name__ == "__main__":
    ONE = paddle.ones([1])
    take_4_megabytes = oarlock.to_static(lambda x: x.tile([2**20]) + 1)
    take_4_megabytes(ONE)
    for case in CASES:
        case()
        print(case.__name__, flush=True)
