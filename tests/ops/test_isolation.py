"""Kernels that may trust their operands never get made-up ones in this process."""

import os
import signal
import sys
import time

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import oarlock
from oarlock.api.explaining.report import report_of
from oarlock.host import isolation
from oarlock.ops.inference import probing


@pytest.fixture(autouse=True)
def probed_here(monkeypatch):
    """The names of the kernels that get made-up operands in this process."""
    names, run = set(), probing.Probe._run

    def _run(probe):
        names.add(probe.op.name)
        return run(probe)

    monkeypatch.setattr(probing, "outcomes", {})
    monkeypatch.setattr(probing.Probe, "_run", _run)
    return names


@pytest.fixture(params=["child", "worker"])
def either_process(request, monkeypatch):
    if request.param == "child" and sys.platform != "linux":
        pytest.skip("only Linux forks")
    monkeypatch.setattr(isolation, "_may_fork", lambda: request.param == "child")


def reading_loss(scores, texts, text_lengths):
    steps, lines, _ = scores.shape
    return F.ctc_loss(scores, texts, paddle.to_tensor([steps] * lines), text_lengths)


def batch(lines):
    texts = paddle.to_tensor(np.arange(lines * 10).reshape(lines, 10) % 5 + 1, "int32")
    return paddle.randn([40, lines, 6]), texts, paddle.full([lines], 10, "int64")


def assert_agrees(compiled, function, *args):
    np.testing.assert_allclose(compiled(*args), function(*args), rtol=1e-4)


def test_ctc_loss_survives_other_batch_sizes(either_process, probed_here):
    compiled = oarlock.to_static(reading_loss, full_graph=True)
    for lines in (64, 23, 7):
        assert_agrees(compiled, reading_loss, *batch(lines))
    assert not report_of(compiled._engine).breaks
    assert "warpctc" not in probed_here


def test_dtypes_and_places_reach_the_other_process(either_process, probed_here):
    def function(x):
        return paddle.logspace(0, 1, 3, dtype="float64").sum() + paddle.linalg.lu(x)[0]

    assert_agrees(oarlock.to_static(function, full_graph=True), function, paddle.randn([3, 3]))
    assert not {"lu", "logspace"} & probed_here


def test_fault_in_the_other_process_shows(either_process):
    with pytest.raises(RuntimeError, match="TypeError: len"):
        isolation.call_isolated(len)


def test_death_of_the_other_process_is_an_error(either_process):
    assert isolation.call_isolated(os.getpid) != os.getpid()
    with pytest.raises(isolation.NoAnswer, match="kills the process"):
        isolation.call_isolated(os.abort)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_call_that_does_not_end_is_stopped(monkeypatch):
    monkeypatch.setattr(isolation, "_may_fork", lambda: True)
    monkeypatch.setattr(isolation, "MOST_SECONDS", 0.01)
    with pytest.raises(isolation.NoAnswer, match="does not end"):
        isolation.call_isolated(signal.pause)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_stuck_child_ends_though_nobody_stops_it(monkeypatch):
    monkeypatch.setattr(isolation, "_may_fork", lambda: True)
    monkeypatch.setattr(isolation, "MOST_SECONDS", 0.01)
    monkeypatch.setattr(isolation, "_answer", lambda stream, kill: (stream.read(), None))
    assert isolation.call_isolated(lambda: time.sleep(20)) == b""


def test_real_operands_serve_where_no_process_starts(monkeypatch, probed_here, tmp_path):
    monkeypatch.setattr(isolation, "_may_fork", lambda: False)
    monkeypatch.setattr(isolation, "_workers", {})
    monkeypatch.setattr(sys, "executable", "")
    assert_agrees(oarlock.to_static(reading_loss, full_graph=True), reading_loss, *batch(5))
    with pytest.raises(oarlock.ConversionError, match="`lu` must be tried in another process"):
        oarlock.save(lambda x: paddle.linalg.lu(x), tmp_path / "m", [InputSpec([3, 3])])
    assert not {"warpctc", "lu"} & probed_here


def distinct_columns(x):
    """Paddle's kernel divides by the number of rows."""
    return paddle._C_ops.unique(x, True, True, True, [1], paddle.int64)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="each death would cost a new worker")
def test_arm_that_would_kill_is_not_tried_here(monkeypatch):
    monkeypatch.setattr(isolation, "_may_fork", lambda: True)
    compiled = oarlock.to_static(lambda flag, x: distinct_columns(x) if flag else x)
    assert compiled(paddle.to_tensor(False), paddle.ones([0, 7])).shape == [0, 7]


@pytest.mark.skipif(sys.platform != "linux", reason="each death would cost a new worker")
def test_save_refuses_a_kernel_that_dies(monkeypatch, tmp_path):
    monkeypatch.setattr(isolation, "_may_fork", lambda: True)
    with pytest.raises(oarlock.ConversionError, match="`unique` kills the process"):
        oarlock.save(distinct_columns, tmp_path / "m", [InputSpec([0, 7])])


def test_ordinary_model_starts_no_process(monkeypatch):
    monkeypatch.delattr(isolation, "call_isolated")
    image = nn.Sequential(nn.Conv2D(2, 4, 3), nn.BatchNorm2D(4), nn.MaxPool2D(2), nn.Flatten(2))
    table, encoder = nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8)

    def loss(x, ids):
        x = paddle.concat([x.astype("uint8")] * 2)[::2].astype("float32")
        return F.cross_entropy(encoder(image(x) + table(ids)), ids)

    specs = [InputSpec([None, 2, 6, 6]), InputSpec([None, 4], "int64")]
    compiled = oarlock.to_static(loss, specs, full_graph=True, backend="paddle")
    assert compiled(paddle.ones([3, 2, 6, 6]), paddle.ones([3, 4], "int64")).shape == []


def test_lstm_with_dropout_and_accuracy_start_no_process(monkeypatch):
    monkeypatch.delattr(isolation, "call_isolated")
    lstm = nn.LSTM(3, 4, num_layers=2, dropout=0.5)

    def accuracy(x, labels):
        return paddle.metric.accuracy(lstm(x)[0][:, -1], labels, k=4)

    compiled = oarlock.to_static(accuracy, full_graph=True, backend="paddle")
    assert compiled(paddle.ones([2, 5, 3]), paddle.ones([2, 1], "int64")) == 1


def test_optimizer_without_a_formula_starts_no_process(monkeypatch):
    monkeypatch.delattr(isolation, "call_isolated")
    net = nn.Linear(3, 2)
    optimizer = paddle.optimizer.RMSProp(0.1, parameters=net.parameters())

    @oarlock.to_static(full_graph=True, backend="paddle")
    def step(x):
        (loss := net(x).sum()).backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    assert step(paddle.ones([3])) > step(paddle.ones([3]))
