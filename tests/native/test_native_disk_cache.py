"""The disk cache of object code."""

import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import pytest

import oarlock
from oarlock.artifact import disk_cache
from oarlock.artifact.disk_cache import cached
from oarlock.host import isolation
from oarlock.host.kernels import PaddleOp, kernel_named
from oarlock.ops.inference import probing
from oarlock.runtime import graph_cache, program, training

PROGRAM = """
import paddle, oarlock
net = paddle.nn.Sequential(paddle.nn.Conv2D(3, 8, 3), paddle.nn.ReLU(), paddle.nn.MaxPool2D(2))
x = paddle.randn([1, 3, 9, 9])
with paddle.no_grad():
    assert paddle.allclose(oarlock.to_static(net.forward, freeze=True)(x), net(x), atol=1e-5)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_another_process_compiles_nothing(folder):
    seen = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", PROGRAM], check=True, capture_output=True)
        seen.append([(path, path.stat().st_ino) for path in entries(folder)])
    assert seen[0] and seen[0] == seen[1]


def test_an_entry_is_private_and_used_again(folder):
    assert cached("a", lambda: b"first") == cached("a", lambda: b"second") == b"first"
    assert cached("b", lambda: b"other") == b"other"
    assert not any(path.stat().st_mode & 0o077 for path in folder.rglob("*"))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_or_exposed_entry_is_rebuilt(folder, spoil):
    cached("a", lambda: b"first")
    spoil(*entries(folder))
    assert cached("a", lambda: b"second") == cached("a", lambda: b"third") == b"second"


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.touch()
    assert cached("a", lambda: b"first") == b"first"


def test_an_empty_name_turns_it_off(monkeypatch, tmp_path):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)
    cached("a", lambda: b"first")
    assert cached("a", lambda: b"second") == b"second" and not os.listdir(Path())


def test_the_size_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2**20)
    for number in range(100):
        cached(str(number), lambda: bytes(40_000))
    assert 0 < sum(path.stat().st_size for path in entries(folder)) <= 2**20


def test_an_entry_that_is_too_large_evicts_nothing(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2**20)
    cached("a", lambda: b"first")
    for number in range(60):
        cached(str(number), lambda: bytes(2**17))
    assert cached("a", lambda: b"second") == b"first"


@pytest.fixture
def stages(monkeypatch):
    """The names of the stages that have run."""
    ran = []

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: ran.append(name) or original(*args))

    watch(program, "lower")
    watch(training, "differentiate")
    watch(oarlock.transforms.autodiff.Derivative, "pullback")
    return ran


def leaf(*shape):
    x = paddle.linspace(-1, 2, int(np.prod(shape))).reshape(shape)
    x.stop_gradient = False
    return x


def branching(x, w):
    y = (x[1:] @ w).astype("float64").tanh()
    while y.abs().sum() > 1:
        y = y * y
    return y.sum(), paddle.logcumsumexp(y.flatten()).mean() + paddle.zeros([1], "float64")


def test_a_graph_seen_before_skips_the_stages_forward_and_backward(stages):
    def gradients(wrap, rows, result):
        x, w = leaf(rows, 3), leaf(3, 2)
        oarlock.marker.dynamic_dims(x, 0)
        wrap(branching)(x, w)[result].backward()
        return np.concatenate([x.grad.numpy().ravel(), w.grad.numpy().ravel()])

    def check(result):
        stages.clear()
        found = gradients(oarlock.to_static, 4, result)
        np.testing.assert_allclose(found, gradients(lambda f: f, 4, result), 1e-4, 1e-6)

    check(0)
    assert stages == ["differentiate", "lower", "pullback", "lower"]
    check(0)
    assert stages == []
    check(1)  # A new backward graph, from the derivative that was recalled.
    assert stages == ["pullback", "lower"]


def test_whatever_the_code_depends_on_is_in_the_key(stages, monkeypatch):
    def compiles(x, scale, table):
        def f(x):
            return x * scale + paddle.to_tensor(table.tolist())

        stages.clear()
        assert oarlock.to_static(f)(x).tolist() == f(x).tolist()
        return bool(stages)

    x, table = paddle.ones([2, 40]), np.zeros(40, "float32")
    assert compiles(x, 2.0, table) and not compiles(x + 1, 2.0, table)
    assert compiles(x, 3.0, table)
    assert compiles(x, 2.0, np.where(np.arange(40) == 20, 1, table))
    assert compiles(paddle.ones([40, 2]).T, 2.0, table)
    monkeypatch.setattr(graph_cache, "_VERSIONS", "another oarlock")
    assert compiles(x, 2.0, table)


def test_a_recalled_graph_fails_at_its_line_and_prints(stages, capsys):
    def pick(x, index):
        if x.sum() > 0:
            print("positive")
        return x[index]

    def take(x, index):
        return paddle.gather(x, index)

    for _ in range(2):
        assert oarlock.to_static(pick)(paddle.ones([2]), paddle.to_tensor(1)).item() == 1
        compiled = oarlock.to_static(take)
        with pytest.raises((IndexError, ValueError)):
            compiled(paddle.ones([2]), paddle.to_tensor([5]))
        (cause,) = compiled._engine.fallbacks
        assert cause.location.function == "take"
    assert capsys.readouterr().out == "positive\n" * 2


def test_frozen_weights_are_neither_stored_nor_recalled(folder):
    x = paddle.ones([1, 16])
    for _ in range(2):
        net = paddle.nn.Linear(16, 1)
        with paddle.no_grad():
            assert paddle.allclose(
                oarlock.to_static(net.forward, freeze=True)(x), net(x), atol=1e-5
            )
        weights = net.weight.numpy().tobytes()[:16]
        assert not any(weights in path.read_bytes() for path in entries(folder))


def test_kernels_are_probed_again_only_under_other_flags(monkeypatch):
    probed, run = [], probing.Probe._run
    monkeypatch.setattr(probing.Probe, "_run", lambda self: probed.append(self) or run(self))

    def f(x):
        return (x.T + 1).astype("float64"), x[1]

    def probes():
        probed.clear()
        probing.outcomes.clear()
        x = leaf(2, 3)
        assert [y.tolist() for y in oarlock.to_static(f)(x)] == [y.tolist() for y in f(x)]
        return bool(probed)

    assert probes() and not probes()
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        assert probes()
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})
    assert not probes()


ARGUMENTS = {
    "text": (lambda x, text: x + paddle.to_tensor([float(ord(c)) for c in text]), "pw"),
    "bytes": (lambda x, data: x * data[0], b"pw"),
    "int": (lambda x, number: x + number, 4111),
    "float": (lambda x, number: (x * number).logcumsumexp(), 41.11),
    "list": (lambda x, numbers: x + paddle.to_tensor(numbers), [41.0, 11.0]),
    "array": (lambda x, array: x * array.tolist()[0], np.array([41.0, 11.0])),
    "dict": (lambda x, request: x * request["pin"], {"pin": 4111}),
    "object": (lambda x, request: x * request.pin, types.SimpleNamespace(pin=4111)),
    "keys": (lambda x, counts: x * sum(counts), {4111: None}),
    "closure": (lambda x, scale: scale(x), (lambda pin: lambda x: x * pin)(4111)),
    "self": (lambda x, self: x * self, 41.11),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_graph_that_holds_an_argument_is_not_stored(folder, name):
    function, argument = ARGUMENTS[name]
    oarlock.to_static(lambda x: x + 1)(leaf(2))  # The code that all graphs share.
    before, compiled, x = entries(folder), oarlock.to_static(function), leaf(2)
    (y := compiled(x, argument)).sum().backward()
    np.testing.assert_allclose(y.numpy(), function(x, argument).numpy(), 1e-6)
    assert compiled.get_traced_count() == 1 and entries(folder) == before


def test_a_model_is_stored_whatever_its_settings_and_its_unused_arguments(stages):
    def loss(net, batch, mask=None, is_mean=True):
        total = sum(net(x, mask).sum() for x in batch["inputs"])
        return total.mean() if is_mean else total

    net = paddle.nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0)
    for name in ("first", "second"):
        stages.clear()
        with paddle.no_grad():
            batch = {"inputs": [paddle.ones([1, 2, 4])], "name": name}
            oarlock.to_static(loss)(net, batch, None, is_mean=False)
        assert bool(stages) == (name == "first")


def test_a_graph_with_dropout_is_stored(stages):
    def f(x):
        return paddle.nn.functional.dropout(x, 0.25)

    def draw(function):
        paddle.seed(1)
        return function(paddle.full([40], 3.0)).tolist()

    for expected in (["lower"], []):
        stages.clear()
        assert draw(oarlock.to_static(f, full_graph=True)) == draw(f)
        assert stages == expected


def test_no_constant_can_be_read_in_an_entry(folder):
    """An argument can reach a graph by way of state, too."""
    history = [*range(4111, 4143)]
    oarlock.to_static(lambda x: x + paddle.to_tensor(history))(paddle.ones([32], "int64"))
    stored = b"".join(path.read_bytes() for path in entries(folder))
    assert stored and np.array(history).tobytes() not in stored and b"ELF\x02" not in stored


def test_a_relative_cache_home_is_ignored(monkeypatch, tmp_path):
    monkeypatch.delenv("OARLOCK_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    cached("a", lambda: b"first")
    assert entries(tmp_path / "home") and os.listdir() == ["home"]


@pytest.mark.parametrize(
    "value",
    [lambda: 0, [].append, PaddleOp("renamed", kernel_named("abs").function), isolation._REDUCERS],
    ids=["function", "method", "kernel", "lambdas of the compiler"],
)
def test_what_has_no_name_is_not_stored(folder, value):
    graph_cache.store("a", value)
    assert not entries(folder)


def test_a_fault_in_storing_shows(monkeypatch):
    monkeypatch.setattr(disk_cache, "write", len)
    with pytest.raises(TypeError, match="len"):
        graph_cache.store("a", 1)
