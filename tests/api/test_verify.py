"""`verify` passes what is right, names faults that are planted, and leaves no trace."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import oarlock
from oarlock.capture.reconstruct import effects
from oarlock.capture.rules import table
from oarlock.capture.state.tensors import call_kernel
from oarlock.ops import primitives as p
from oarlock.ops.formulas import op_def
from oarlock.ops.formulas.idioms import with_gradient_of
from oarlock.runtime import program
from oarlock.transforms.rewriting import Rewriter

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")
CALLS = 0


def sample(*shape, grad=False):
    values = np.random.default_rng(sum(shape)).standard_normal(shape).astype("float32")
    return paddle.to_tensor(values, stop_gradient=not grad)


def blamed(verdict):
    assert not verdict
    with open(verdict.location.file) as source:
        line = source.readlines()[verdict.location.line - 1].strip()
    assert line in str(verdict)
    return verdict.stage, verdict.op, line


def plant_rule(monkeypatch, function, rule):
    monkeypatch.setitem(table.RULES, id(function), rule)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Dropout(0.4)
        self.steps, self.seen = 0, []

    def forward(self, x):
        global CALLS
        CALLS += 1
        self.steps += 1
        h = self.norm(self.fc(x))
        self.seen.append(h.mean())
        h = F.relu(h) + paddle.rand([4])
        return self.drop(h)


def state_of(net):
    tensors = [(x.numpy().tobytes(), x.data_ptr(), x.grad is None) for x in net.parameters()]
    generator = paddle.get_rng_state()[0].current_seed(), random.getstate()
    return tensors, net.steps, len(net.seen), CALLS, generator


def test_training_layer_agrees_under_one_seed_and_is_left_as_it_was():
    net, x = oarlock.to_static(Net()), sample(8, 4, grad=True)
    paddle.seed(1)
    following = paddle.rand([2]).tolist()
    paddle.seed(1)
    before = state_of(net)
    verdict = oarlock.verify(net, x)
    assert verdict and (verdict.stage, verdict.op, verdict.location) == (None, None, None)
    assert "graphs: 1, breaks: 0" in str(verdict) and "gradients compared: 5" in str(verdict)
    assert state_of(net) == before and x.grad is None
    assert paddle.rand([2]).tolist() == following
    assert net.forward.get_traced_count() == 0


def test_whole_training_step_is_undone(capsys):
    def step(x):
        loss = (Square.apply(net(x)) * random.random() * np.random.rand()).mean()
        loss.backward()
        optimizer.step()
        print("loss", float(loss))
        return loss

    class Square(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensor()[0]

    net, x = nn.Linear(4, 2), sample(3, 4)
    optimizer = paddle.optimizer.Momentum(0.1, parameters=net.parameters())
    for _ in range(2):  # Before the optimizer and the parameters have any state, and after.
        held = [*net.parameters(), *optimizer.state_dict().values()]
        before = [(x.tolist(), x.grad is not None and x.grad.tolist()) for x in held]
        assert oarlock.verify(step, x)
        held = [*net.parameters(), *optimizer.state_dict().values()]
        assert [(x.tolist(), x.grad is not None and x.grad.tolist()) for x in held] == before
        assert capsys.readouterr().out == ""
        step(x)
        capsys.readouterr()


def test_written_views_and_the_callers_tape_are_left_alone():
    def f(rows, columns, taped):
        rows.add_(paddle.ones([4]))
        columns[0] = 7.0
        return taped * rows.sum()

    first, second, leaf = sample(3, 4), sample(4, 3), sample(2, grad=True)
    taped = leaf * leaf
    assert oarlock.verify(f, first[:2], second[:, 1], taped=taped)
    assert (first.tolist(), second.tolist()) == (sample(3, 4).tolist(), sample(4, 3).tolist())
    assert oarlock.verify(lambda: taped * 2)
    assert leaf.grad is None
    taped.sum().backward()
    assert leaf.grad.tolist() == (leaf * 2).tolist()


def test_shape_that_the_call_changes_in_place_is_put_back():
    x = sample(6)
    for call in lambda x: x.reshape_([3, 2]).scale_(2), lambda x: x.reshape_([3, 2]) + 1:
        assert oarlock.verify(call, x)
        assert (x.shape, x.tolist()) == ([6], sample(6).tolist())


def test_wrong_formula_is_a_fault_of_code_generation(monkeypatch):
    monkeypatch.setattr(op_def("relu"), "formula", lambda x: p.select(x > 0, x, x * 0.01))
    net = Net()
    before = state_of(net)
    verdict = oarlock.verify(net, sample(8, 4))
    assert blamed(verdict) == ("code generation", "relu", "h = F.relu(h) + paddle.rand([4])")
    assert "`result`" in verdict.differences
    assert state_of(net) == before


def test_wrong_gradient_is_found_in_a_loop_on_a_tensor(monkeypatch):
    def f(x):
        while x.abs().max() > 0.5:
            x = x * 0.5
            x = F.relu(x)
        return x

    right = op_def("relu").formula
    monkeypatch.setattr(op_def("relu"), "formula", lambda x: with_gradient_of(right(x), x * 2))
    verdict = oarlock.verify(f, sample(6, grad=True))
    assert blamed(verdict) == ("code generation", "relu", "x = F.relu(x)")
    assert list(verdict.differences) == ["the gradient of `x`"]


def test_wrong_statistics_are_found_though_the_result_is_right(monkeypatch):
    right = op_def("batch_norm").formula

    def without_momentum(x, mean, variance, scale, bias, is_test, momentum, *rest):
        return right(x, mean, variance, scale, bias, is_test, 0.5, *rest)

    monkeypatch.setattr(op_def("batch_norm"), "formula", without_momentum)
    with paddle.no_grad():
        verdict = oarlock.verify(Net(), sample(8, 4))
    assert blamed(verdict) == ("code generation", "batch_norm", "h = self.norm(self.fc(x))")
    assert list(verdict.differences) == ["`self.norm._mean`", "`self.norm._variance`"]


def test_wrong_rewrite_of_two_ops_is_found_at_the_second(monkeypatch):
    def cancel(self, node):
        inner = node.inputs[0].node if node.op is p.multiply else None
        is_hit = inner is not None and inner.op is p.add
        return self.mapped(node.inputs[:1]) if is_hit else self.copy(node)

    def f(x):
        y = x * 2
        y = y + x
        y = y * x
        return y - 1

    wrong, right = type("Wrong", (Rewriter,), {"rewrite": cancel}), program.simplify
    monkeypatch.setattr(program, "simplify", lambda graph: right(wrong(graph).run()))
    assert blamed(oarlock.verify(f, sample(5))) == ("code generation", "mul", "y = y * x")


def wave(x):
    unused = paddle.cos(x * 5)  # noqa: F841
    y = x * 2
    y = F.relu(y + 1) * 3
    return y - float(x.numpy().sum())


@pytest.mark.parametrize(
    "rule",
    [lambda ctx, x: call_kernel(ctx, "sigmoid", x), lambda ctx, x: x],
    ids=["another op", "no op"],
)
def test_wrong_rule_is_a_fault_of_capture(monkeypatch, rule):
    plant_rule(monkeypatch, paddle._C_ops.relu, rule)
    verdict = oarlock.verify(wave, sample(3, 4))
    assert blamed(verdict) == ("capture", "relu", "y = F.relu(y + 1) * 3")


def test_op_that_capture_drops_is_blamed_rather_than_the_next(monkeypatch):
    def f(x):
        y = F.relu(x)
        return y * 3

    plant_rule(monkeypatch, paddle._C_ops.relu, lambda ctx, x: x)
    assert blamed(oarlock.verify(f, sample(3, 4))) == ("capture", "relu", "y = F.relu(x)")


def test_lost_detach_is_named(monkeypatch):
    def f(x):
        y = (x * 2).detach()
        return x * y

    plant_rule(monkeypatch, vars(paddle.Tensor)["detach"], lambda ctx, x: x)
    verdict = oarlock.verify(f, sample(4, grad=True))
    assert blamed(verdict) == ("capture", "detach", "y = (x * 2).detach()")


def test_lost_write_in_place_is_named(monkeypatch):
    def f(x):
        x[1] = 5.0
        return x.sum()

    monkeypatch.setattr(effects.host, "write_back", lambda target, contents: None)
    verdict = oarlock.verify(oarlock.to_static(f, backend="paddle"), sample(4))
    assert blamed(verdict) == ("capture", "setitem", "x[1] = 5.0")
    assert list(verdict.differences) == ["`x`"]


def test_lost_python_effect_is_named(monkeypatch):
    def f(x):
        log["calls"] += 1
        return x + 1

    log = {"calls": 0}
    monkeypatch.setattr(effects, "journal_lines", lambda script, entry: ())
    verdict = oarlock.verify(f, sample(4))
    assert verdict.stage == "capture"
    assert verdict.differences == {"`log['calls']`": "eager gives 1, and compiled 0"}


def test_rounding_that_cancellation_magnifies_is_no_difference():
    def f(x):
        return (x - x.mean(0)).sum(0)

    x = sample(2000, 3)
    assert oarlock.to_static(f)(x).tolist() != pytest.approx(f(x).tolist(), rel=1e-2)
    assert oarlock.verify(f, x)


def test_call_that_cannot_be_repeated_blames_no_stage_of_the_compiler():
    numbers = iter(range(100))
    verdict = oarlock.verify(lambda x: x + next(numbers), sample(2))
    assert not verdict and (verdict.stage, verdict.op) == ("eager", None)
    stamps = []
    verdict = oarlock.verify(lambda x: stamps.append(next(numbers)) or x + 1, sample(2))
    assert verdict and "Not compared, since eager runs differ too: `stamps[0]`" in str(verdict)


def test_bad_calls_raise_their_own_errors():
    with pytest.raises(TypeError, match="Layer or a function, not int"):
        oarlock.verify(3)
    net = Net()
    with pytest.raises(ValueError, match="InvalidArgument"):
        oarlock.verify(net, sample(2, 5))
    assert net.steps == 0
    compiled = oarlock.to_static(lambda x: x + 1, backend="paddle")
    compiled(sample(2))
    assert compiled.get_traced_count() == 1  # Compiling is switched on again.
