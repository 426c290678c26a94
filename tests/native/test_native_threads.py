"""Several threads give the very bits of one, and are used only where they pay."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import oarlock


@pytest.fixture(autouse=True)
def one_thread_afterwards():
    yield
    oarlock.set_num_threads(1)


def randn(*shape):
    return paddle.to_tensor(np.random.default_rng(shape).normal(size=shape).astype("float32"))


def on_one_and_more(step):
    first = step()
    for count in (2, 3, 7):
        oarlock.set_num_threads(count)
        for a, b in zip(first, step(), strict=True):
            np.testing.assert_array_equal(a, b)
    return first


def shared_kernels(function, *args):
    (graph,) = oarlock.explain(function, *args).graphs
    return graph.llvm_ir.count("call i64 @oarlock_parallel_for(")


FUNCTIONS = {
    "long map": (lambda x: paddle.tanh(x) * 2, (100_003,)),
    "transposition": (lambda x: x.transpose([0, 2, 1]) + 1, (3, 301, 203)),
    "rows": (lambda x: F.softmax(x), (37, 2001)),
    "columns": (lambda x: x.max(0), (101, 1013)),
    "total": (lambda x: (x * x).sum(), (600, 512)),
    "tall product": (lambda x: F.relu(x @ x[:37]), (1001, 37)),
    "wide product": (lambda x: x[:5, :90] @ x + 1, (90, 1111)),
    "deep product": (lambda x: x @ x.T, (70, 901)),
    "batch of products": (lambda x: x @ x, (3, 67, 67)),
    "gather": (lambda x: x[(x[:, 0].abs() * 9).astype("int64")], (999, 70)),
}


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_large_kernel_is_shared(name, is_free):
    function, shape = FUNCTIONS[name]
    spec = [paddle.static.InputSpec([None] * len(shape))] if is_free else None
    compiled, x = oarlock.to_static(function, spec, full_graph=True), randn(*shape)
    (result,) = on_one_and_more(lambda: [compiled(x).numpy()])
    np.testing.assert_allclose(result, function(x).numpy(), rtol=1e-4, atol=1e-3)
    assert shared_kernels(compiled, x) >= 1


def network():
    paddle.seed(0)
    return nn.Sequential(
        nn.Conv2D(3, 32, 5, 2, 2),
        nn.GroupNorm(4, 32),
        nn.MaxPool2D(3, 2, 1),
        nn.Conv2D(32, 32, 3, padding=1),
        nn.Conv2D(32, 32, 3, padding=1, groups=32),
        nn.Conv2DTranspose(32, 8, 3, 2),
        nn.Flatten(),
        nn.Linear(8 * 33 * 33, 300),
    )


def test_gradients_of_a_network():
    net, x = oarlock.to_static(network(), full_graph=True), randn(3, 3, 64, 64)
    x.stop_gradient = False
    inputs = [x, *net.parameters()]
    on_one_and_more(lambda: [g.numpy() for g in paddle.grad(net(x).square().sum(), inputs)])


@paddle.no_grad()
def test_a_frozen_network():
    net, x = oarlock.to_static(network(), full_graph=True, freeze=True), randn(3, 3, 64, 64)
    (result,) = on_one_and_more(lambda: [net(x).numpy()])
    np.testing.assert_allclose(result, network()(x).numpy(), atol=1e-3)


def test_repeated_indices_add_up_in_order():
    table = nn.Embedding(5, 600)
    net = oarlock.to_static(table, full_graph=True)
    ids, seed = paddle.arange(2000) % 5, randn(2000, 600)
    on_one_and_more(lambda: [paddle.grad(net(ids), table.weight, seed)[0].numpy()])


def test_a_failure_in_any_part_is_eagers_error():
    oarlock.set_num_threads(2)
    table = nn.Embedding(5, 600)
    net = oarlock.to_static(table)
    for place in (0, 1999):
        ids = paddle.arange(2000) % 5
        ids[place] = 5
        with pytest.raises(ValueError, match="expected >= 0 and < 5"), paddle.no_grad():
            net(ids)


def test_a_small_graph_stays_on_one_thread():
    assert shared_kernels(lambda x: F.softmax(x @ x.T), randn(8, 64)) == 0


def test_python_threads_take_turns_at_the_pool():
    oarlock.set_num_threads(2)
    compiled, x = oarlock.to_static(lambda x: x @ x), randn(200, 200)
    expected = compiled(x).numpy()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: np.array_equal(compiled(x).numpy(), expected), range(200)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_loader_goes_on():
    assert "fork" in multiprocessing.get_all_start_methods()
    oarlock.set_num_threads(2)
    compiled, x = oarlock.to_static(lambda x: x @ x), randn(200, 200)
    expected = compiled(x).numpy()

    class Squares(paddle.io.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return compiled(x).numpy()

    batches = list(paddle.io.DataLoader(Squares(), num_workers=2, timeout=60))
    assert [np.array_equal(batch.numpy()[0], expected) for batch in batches] == [True] * 4


def test_the_environment_sets_the_number_and_workers_start_on_demand():
    program = (
        "import os, paddle, oarlock\n"
        "def count(): return len(os.listdir('/proc/self/task'))\n"
        "f = oarlock.to_static(lambda x: x + 1)\n"
        "small, large = paddle.ones([9]), paddle.ones([999, 999])\n"
        "f(small); before = count(); f(large)\n"
        "print(oarlock.get_num_threads(), count() - before)"
    )
    env = os.environ | {"OMP_NUM_THREADS": "3"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, check=True)
    assert done.stdout.split()[-2:] == [b"3", b"2"]


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_a_bad_number_is_refused(count, error):
    before = oarlock.get_num_threads()
    with pytest.raises(error, match="number of threads"):
        oarlock.set_num_threads(count)
    assert oarlock.get_num_threads() == before
