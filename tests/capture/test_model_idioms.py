"""What the models of Paddle's packages do in Python, in small. Each is one graph."""

import collections
import copy
import functools
import inspect
import itertools
import logging
import math

import numpy as np
import paddle
import pytest
from harness.twins import agrees, ramp, tensor

import oarlock
from oarlock.graph import Symbol, sizes

SIGNS = [(ramp(2, 3) + 1,), (ramp(2, 3) - 2,)]
Step = collections.namedtuple("Step", "state score")


def test_text_of_numbers_from_tensors_is_made_after_the_graph():
    def f(x, log):
        loss, best = x.mean(), x.argmax().item()
        shown = [best]
        log.append(f"loss {loss.item():.3f} at {shown}" + "!")
        shown.append(0)
        print("%5.2f, %d" % (loss.item(), best), f"{loss:.1e}")  # noqa: UP031
        return ", ".join([str(best), "{:.2f}".format(float(loss))])  # noqa: UP032

    agrees(f, *[(x, []) for (x,) in SIGNS])


def test_text_in_branches_and_loops():
    def f(x):
        note = "none"
        while x.abs().max() > 1:
            x = x / 2
            print(f"peak {x.abs().max().item():.2f}", {"shape": x.shape})
        if x.sum() > 0:
            note = f"up by {x.sum().item():.2f}"
        return x, note

    agrees(f, *SIGNS, (ramp(2, 3) * 9,))


def test_text_that_is_looked_into_or_may_raise_is_a_break():
    def f(x):
        return x * ("-" in f"{x.sum().item():.1f}") * bool(str(x.argmax().item()))

    agrees(f, *SIGNS, graphs=None, breaks=["varying-value"])
    calls = [(tensor(2.5),), (tensor(math.nan),)]
    agrees(lambda x: "%d" % (x * 2).item(), *calls, breaks=["varying-value"])  # noqa: UP031


def test_numbers_from_tensors_round_and_divide_as_in_python():
    def f(x):
        v = x.item()
        return repr([round(v, 2), v // 0.1, -7 // v, math.log2(abs(v)), math.isclose(v, 1)])

    agrees(f, *[(tensor(v, dtype="float64"),) for v in (2.675, 1.0, -0.125, 1e-3)])


def test_python_function_that_refuses_a_number_from_a_tensor_raises():
    calls = [(tensor(8.0),), (tensor(-1.0),)]
    agrees(lambda x: x * math.log2(x.item()), *calls, fallbacks=["graph-failed"])


@pytest.mark.parametrize("source", [lambda x: x * 2, lambda x: np.ones((2, 3), "float32")])
def test_set_value(source):
    def f(x, weight):
        row = weight[0]
        weight.set_value(source(x))
        return row + 1, weight.stop_gradient

    weight = ramp(2, 3)
    weight.stop_gradient = False
    agrees(f, *[(x, weight) for (x,) in SIGNS])


def test_set_value_of_another_shape_raises():
    agrees(lambda x: x.set_value(x[0]), SIGNS[0], graphs=0, breaks=["raises"])


def test_single_dispatch_follows_its_registry():
    @functools.singledispatch
    def scaled(by, x):
        return x

    compiled = oarlock.to_static(lambda x: scaled(2, x) + 1, full_graph=True)
    assert compiled(tensor(3.0)) == 4
    scaled.register(int, lambda by, x: by * x)
    assert compiled(tensor(3.0)) == 7


def test_subscript_objects_of_numpy():
    agrees(lambda x: x[np.s_[:, 1:]] + x[np.index_exp[0]][np.s_[1:]], *SIGNS)


@pytest.mark.parametrize("row", [lambda *parts: parts, Step])
def test_list_of_tuples_grows_in_a_loop_on_a_tensor(row):
    def f(x):
        steps = [row(x, 0.5)]
        while x.abs().max() > 1:
            x = x / 2
            steps.append(row(x + 1, x.sum().item()))
        return paddle.stack([state * score for state, score in steps]), steps[-1][1], steps

    agrees(f, *SIGNS, (ramp(2, 3) * 9,), (ramp(2, 3),))


def test_where_makes_no_case_of_a_size_of_one():
    def f(x):
        return paddle.where(x[:, :1] > 0, x, 0.0) + paddle.where(x[0] > 0, x[0], x)

    spec = [paddle.static.InputSpec([None, None])]
    agrees(f, (ramp(2, 3),), (ramp(1, 3),), (ramp(4, 1),), input_spec=spec)


class Criteria(list):
    limit = 0


class Config:
    def __init__(self):
        self.seen, self.order = {"a"}, collections.OrderedDict(b=[1])
        self.counts, self.last = collections.defaultdict(list, c=[2]), collections.deque([3], 2)
        self.step, self.criteria = Step([4], 5), Criteria([[6]])


def test_deep_copy_of_containers_after_a_branch():
    def f(x, config):
        x = x * 2 if x.sum() > 0 else x
        config.criteria.limit = x.argmax().item()
        twin = copy.deepcopy(config)
        twin.criteria[0].append(7)
        twin.counts["d"].append(8)
        twin.last.extend([9, 10])
        return x, twin, twin.criteria.limit, copy.deepcopy(Criteria([config.seen]))

    agrees(f, *[(x, Config()) for (x,) in SIGNS])


def test_name_of_a_tensor_as_a_key():
    def f(x):
        return x * (x.name in {x.name: 1})

    agrees(f, SIGNS[0], graphs=None, breaks=["varying-value"])


def test_older_dict_is_keyed_by_tensors_of_the_call():
    cache = {}

    def slope(y, x):
        if (y, x) not in cache:
            cache[y, x] = paddle.grad(y, x, create_graph=True)[0]
        return cache[y, x]

    def f(x):
        y = x.sin()
        return y, slope(y, x) + slope(y, x), cache.get((x, 0))

    compiled = oarlock.to_static(f, full_graph=True)
    for count, (x,) in enumerate(SIGNS, 1):
        x = paddle.to_tensor(x.numpy(), stop_gradient=False)
        y, doubled, absent = compiled(x)
        assert absent is None and len(cache) == count
        np.testing.assert_allclose(cache[y, x] * 2, doubled)
        np.testing.assert_allclose(cache[y, x], x.cos(), atol=1e-6)
    cache[x, 0] = "found"
    assert compiled(x)[2] == "found"


def test_logs_come_after_the_graph_from_the_users_line(caplog):
    logger = logging.getLogger("model")

    def note(text):
        logger.log(logging.WARNING, text, stacklevel=2)

    def f(x):
        note("started")
        logger.debug("unheard %s", logger)
        if x.sum() > 0:
            logger.warning("mean %.2f of %s", x.mean().item(), x.shape)
        return x * len(inspect.signature(note).parameters)

    def records(run):
        caplog.clear()
        assert [run(x).shape for (x,) in SIGNS] == [[2, 3]] * 2
        return [(r.getMessage(), r.levelno, r.funcName, r.lineno) for r in caplog.records]

    assert records(oarlock.to_static(f, full_graph=True)) == records(f) != []


def test_text_of_a_position_leaves_a_loop():
    def f(x):
        for i in range(int(x.abs().max()) + 2):
            if x.sum() < i * 9:
                return f"row {i}"

    agrees(f, *SIGNS)


def test_sizes_after_several_strides_have_one_form():
    symbol = Symbol(5, -math.inf)
    assert ((symbol.size - 1) // 2 + 1 - 1) // 2 + 1 == (symbol.size + 3) // 4
    for a, b, c, d in itertools.product((-7, 0, 3), (2, -3), (-1, 5), (4, -2)):
        size = ((symbol.size + a) // b + c) // d
        assert all(
            sizes.evaluate(size, {symbol: n}) == ((n + a) // b + c) // d for n in range(-9, 9)
        )
