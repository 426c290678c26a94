"""Kernels that may trust their operands never get made-up ones in this process."""

import os
import signal
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import oarlock
from oarlock.api.explaining.report import report_of
from oarlock.host import isolation
from oarlock.ops import probing


@pytest.fixture(autouse=True)
def probed_here(monkeypatch):
    """The names of the kernels that get made-up operands in this process."""
    names, run = set(), probing.Probe._run

    def _run(probe):
        names.add(probe.kernel.name)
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
        return paddle.logspace(0, 1, 3, dtype="float64").sum() + paddle.linalg.qr(x)[1]

    assert_agrees(oarlock.to_static(function, full_graph=True), function, paddle.randn([3, 3]))
    assert not {"qr", "logspace"} & probed_here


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


def test_real_operands_serve_where_no_process_starts(monkeypatch, probed_here, tmp_path):
    monkeypatch.setattr(isolation, "_may_fork", lambda: False)
    monkeypatch.setattr(isolation, "_workers", {})
    monkeypatch.setattr(sys, "executable", "")
    assert_agrees(oarlock.to_static(reading_loss, full_graph=True), reading_loss, *batch(5))
    with pytest.raises(oarlock.ConversionError, match="`qr` must be tried in another process"):
        oarlock.save(lambda x: paddle.linalg.qr(x), tmp_path / "m", [InputSpec([3, 3])])
    assert not {"warpctc", "qr"} & probed_here


def test_arm_that_would_kill_is_not_tried_here(probed_here):
    def function(flag, x, y):
        return paddle.atan2(x, y) if flag else x

    args = paddle.to_tensor(False), paddle.ones([900, 900]), paddle.ones([900, 1])
    assert oarlock.to_static(function)(*args).shape == [900, 900]
    assert "atan2" not in probed_here


def test_ordinary_model_starts_no_process(monkeypatch):
    monkeypatch.delattr(isolation, "call_isolated")
    image = nn.Sequential(nn.Conv2D(2, 4, 3), nn.BatchNorm2D(4), nn.MaxPool2D(2), nn.Flatten(2))
    table, encoder = nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8)

    def loss(x, ids):
        return F.cross_entropy(encoder(image(x) + table(ids)), ids)

    specs = [InputSpec([None, 2, 6, 6]), InputSpec([None, 4], "int64")]
    compiled = oarlock.to_static(loss, specs, full_graph=True, backend="paddle")
    assert compiled(paddle.ones([3, 2, 6, 6]), paddle.ones([3, 4], "int64")).shape == []
