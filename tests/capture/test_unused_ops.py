"""An op that can raise runs even if nothing uses its result. Any other is removed."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from harness.twins import agrees, ramp, tensor

import oarlock


def ints(*values):
    return tensor(list(values), dtype="int64")


def tried(op):
    def function(*args):
        try:
            op(*args)
        except Exception as error:
            return type(error).__name__
        return "passed"

    return function


X, GOOD, BAD = ramp(4, 3), ints(0, 2), ints(0, 9)
RAISING = {
    "cholesky": (paddle.linalg.cholesky, [paddle.eye(3)], [-paddle.eye(3)]),
    "inverse": (paddle.linalg.inv, [paddle.eye(3)], [paddle.zeros([3, 3])]),
    "gather": (paddle.gather, [X, GOOD], [X, BAD]),
    "embedding": (F.embedding, [GOOD, X], [BAD, X]),
    "scatter": (lambda x, at: paddle.scatter(x, at, x[:2]), [X, GOOD], [X, BAD]),
    "clipped index": (lambda x, at: x.gather(at.clip(0, 7)), [X, GOOD], [X, BAD]),
    "one_hot": (lambda at: F.one_hot(at, 4), [GOOD], [BAD]),
    "label": (lambda x, at: F.cross_entropy(x[:2], at), [X, GOOD], [X, BAD]),
    "floor_divide": (lambda a: 7 // a, [GOOD + 1], [GOOD]),
    "remainder": (lambda a: a % a, [GOOD + 1], [GOOD]),
    "solve": (lambda a: paddle.linalg.solve(a, a), [paddle.eye(3)], [paddle.zeros([3, 3])]),
}


@pytest.mark.parametrize("backend", ["native", "paddle"])
@pytest.mark.parametrize("name", RAISING)
def test_op_is_called_for_its_exception(name, backend):
    op, good, bad = RAISING[name]
    function = tried(op)
    assert function(*good) == "passed" != function(*bad)
    agrees(function, good, bad, good, fallbacks=["graph-failed"], backend=backend)


def in_arm(x, at):
    if at.sum() > 0:
        x.gather(at)
    return x + 1


def in_loop(x, at):
    count = paddle.zeros([], "int64")
    while count < at[1]:
        x.gather(count.reshape([1]))
        count += 1
    return count


def caught(x, at):
    try:
        return x.gather(at) * 2
    except Exception:
        return x[:2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x.gather(at).shape,
        lambda x, at: paddle.zeros_like(x.gather(at)),
        lambda x, at: paddle.zeros_like(F.embedding((at * 1.5).astype("int64"), x).tanh()) + x[0],
        lambda x, at: paddle.full_like(at.maximum(-at) // (9 - at).minimum(at + 1), 2),
        lambda x, at: paddle.ones_like(paddle.linalg.cholesky(paddle.diag(5.0 - at))),
        lambda x, at: x.gather(at)[0],
        lambda x, at: (1 // (9 - at))[0],
        lambda x, at: paddle.concat([x, x.gather(at)])[:4],
        in_arm,
        in_loop,
        caught,
    ],
)
@pytest.mark.parametrize("learns", [False, True])
def test_result_that_is_hardly_used(function, learns):
    x = X.clone()
    x.stop_gradient = not learns
    agrees(function, (x, GOOD), (x, BAD), fallbacks=["graph-failed"])


@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_unused_index_that_would_kill_eager(backend):
    compiled = oarlock.to_static(tried(lambda x, at: x[at]), backend=backend)
    assert [compiled(X, at) for at in (GOOD, ints(0, 10**9))] == ["passed", "IndexError"]


def test_gradient_beside_a_lookup_that_gives_only_its_type():
    def loss(x, at):
        return (paddle.ones_like(F.embedding(at, x).tanh()) * x[:2]).square().sum()

    x = X.clone()
    x.stop_gradient = False
    compiled = oarlock.to_static(loss, full_graph=True)
    np.testing.assert_allclose(*(paddle.grad(f(x, GOOD), x)[0] for f in (compiled, loss)))
    assert not oarlock.explain(compiled, x, GOOD).host_calls


def test_unused_lookup_leaves_only_its_check():
    def function(x, at):
        F.embedding(at, x.tanh() @ x.T)
        return x + 1

    (graph,) = oarlock.explain(function, X, GOOD).graphs
    assert "check(" in graph.lowered_text
    assert not any(name in graph.lowered_text for name in ("gather", "tanh", "matmul"))


def test_gradient_beside_an_unused_host_call():
    def loss(x):
        paddle.linalg.cholesky(x.T @ x + paddle.eye(3))
        return x.square().sum()

    x = X.clone()
    x.stop_gradient = False
    compiled = oarlock.to_static(loss, full_graph=True)
    np.testing.assert_allclose(paddle.grad(compiled(x), x)[0], 2 * X, rtol=1e-6)
    assert [call.name for call in oarlock.explain(compiled, x).host_calls] == ["cholesky"]


@pytest.mark.parametrize(
    "spec", [None, [paddle.static.InputSpec([None, 3])]], ids=["fixed", "free"]
)
def test_ops_that_cannot_raise_are_removed(spec):
    def function(x):
        at = x.argmax(0)
        _ = x.T @ x, x.acos(), x.astype("float16"), x.sort(), at.sort(), x.topk(2), x.roll(1, 0)
        _ = at // 2, x % x, x[x > 0], x.nonzero(), F.softmax(x), F.layer_norm(x, 3), x[1:, 0]
        _ = F.interpolate(x[None, None], scale_factor=2, mode="bilinear"), x.clip(0, 1)
        return x + 1

    (graph,) = oarlock.explain(oarlock.to_static(function, spec), X).graphs
    (plain,) = oarlock.explain(oarlock.to_static(lambda x: x + 1, spec), X).graphs
    assert len(graph.lowered_text.splitlines()) == len(plain.lowered_text.splitlines())


def passing(op):
    def passes(*args):
        try:
            with paddle.no_grad():
                op(*args)
        except Exception:
            return paddle.zeros([])
        return paddle.ones([])

    return passes


def test_saved_model_raises_where_it_lacks_a_handler(tmp_path):
    oarlock.save(passing(paddle.gather), tmp_path / "m", [X, GOOD])
    loaded = oarlock.load(tmp_path / "m")
    assert loaded(X, GOOD) == 1
    with pytest.raises((ValueError, RuntimeError, AssertionError)):
        loaded(X, BAD)


def test_saved_model_raises_where_an_unused_op_would_refuse_its_sizes(tmp_path):
    oarlock.save(
        passing(paddle.add), tmp_path / "m", [paddle.static.InputSpec([None]) for _ in range(2)]
    )
    loaded = oarlock.load(tmp_path / "m")
    assert loaded(paddle.ones([3]), paddle.ones([3])) == 1
    with pytest.raises((ValueError, RuntimeError, AssertionError)):
        loaded(paddle.ones([3]), paddle.ones([2]))


def test_host_call_made_for_its_exception_is_not_saved(tmp_path):
    with pytest.raises(oarlock.ConversionError, match="only for its exception"):
        oarlock.save(passing(paddle.linalg.cholesky), tmp_path / "m", [paddle.eye(3)])


def test_saved_model_leaves_out_other_unused_ops(tmp_path):
    def function(a):
        with paddle.no_grad():
            paddle.linalg.cholesky(a)
        return a + 1

    oarlock.save(function, tmp_path / "m", [paddle.eye(3)])
    assert "cholesky" not in (tmp_path / "m.json").read_text()
