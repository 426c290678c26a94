"""What is too large to unroll is given up early, and what is merely large is not.

The limits are scaled down, and a forecast shows in its message.
"""

import itertools
import sys
import time
from unittest import mock

import paddle
import pytest
from harness.twins import agrees, ramp

import oarlock
from oarlock.api import cache
from oarlock.capture import limits
from oarlock.capture.control import paths
from oarlock.capture.interpreter.eager import EagerMachine
from oarlock.capture.state import layout

MILLION = 1_000_000


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPS", 1000)
    monkeypatch.setattr(limits, "MOST_CALLS", 30_000)
    monkeypatch.setattr(limits, "MOST_BLIND_TRIPS", 150)
    monkeypatch.setattr(limits, "MOST_IDLE_RECURSIONS", 300)


def refusal(function, *args):
    with pytest.raises(oarlock.ConversionError) as caught:
        oarlock.to_static(function, full_graph=True)(ramp(2), *args)
    assert caught.value.cause.name == "too-large"
    assert caught.value.cause.location.file == __file__
    return caught.value.cause.reason


def count_up(x, count=MILLION):
    i = 0
    while i < count:
        x, i = x + 1, i + 1
    return x


def count_down_without_tensors(x):
    left = MILLION
    while left:
        left -= 1
    return x


def step_through_time(x):
    t = 0.0
    while t < 1:
        x, t = x + 1, t + 1 / MILLION
    return x


def ask_a_callee(x):
    def is_done():
        return len(items) == MILLION

    items = []
    while not is_done():
        items.append(x)
    return x


def break_out(x):
    for i in itertools.count():
        if i == MILLION:
            break
    return x


def under_a_test_on_a_tensor(x):
    return count_up(x) if x.sum() > 0 else x


def numbers():
    i = 0
    while i < MILLION:
        yield i
        i += 1


LONG_LOOPS = [
    count_up,
    count_down_without_tensors,
    step_through_time,
    ask_a_callee,
    break_out,
    under_a_test_on_a_tensor,
    lambda x: [x + i for i in range(MILLION)],
    lambda x: sum(x * i for i, _ in enumerate(numbers())),
    lambda x: [x for _ in filter(None, map(abs, [1] * MILLION))],
    lambda x: [x for _ in itertools.repeat(None, MILLION)],
]


@pytest.mark.parametrize("function", LONG_LOOPS)
def test_a_million_trips_are_foreseen_near_their_start(function):
    assert refusal(function).startswith("a loop with 999")


def test_nested_loops_are_foreseen_by_the_outer_one():
    reason = refusal(lambda x: [x + 1 for _ in range(100) for _ in range(10) for _ in range(5)])
    assert reason == "a loop with 97 trips to go would take more than 1,000 tensor ops"


def test_a_count_that_varies_is_foreseen():
    calls = [(ramp(2), count) for count in (2, 3, 5000, 4)]
    report = agrees(count_up, *calls, graphs=3, breaks=["too-large"])
    assert "trips to go" in report.breaks[0].reason


def test_a_loop_with_no_end_in_sight_has_a_limit_of_its_own():
    def endless(x):
        while True:
            pass

    assert refusal(endless) == "a loop has made 150 trips, with no end in sight"


def test_an_endless_loop_on_a_path_that_is_not_taken_costs_one_break(monkeypatch):
    monkeypatch.setattr(paths, "MOST_BLIND_TRIPS_IN_ARM", 20)

    def wait(x, is_stuck):
        x = x + 1
        x.numpy()
        while is_stuck:
            x = x * 2
        return x - 1

    call = ramp(2), paddle.to_tensor(False)
    report = agrees(wait, call, call, graphs=2, breaks=["tensor-to-python", "too-large"])
    assert "in an arm has made 20 trips" in report.breaks[1].reason


def test_arms_inside_a_loop_with_no_end_in_sight_do_not_shorten_it(monkeypatch):
    monkeypatch.setattr(paths, "MOST_BLIND_TRIPS_IN_ARM", 5)

    def halve(x):
        word = ""
        while not word.endswith("a" * 10):
            word += "a"
            if x.sum() > 1:
                x = x / 2
        return x

    agrees(halve, (ramp(4),))


def test_the_work_of_switching_paths_grows_linearly_with_the_length_of_an_arm():
    def snapshots_for(trips):
        def shrink(x, is_wanted):
            if is_wanted:
                for _ in range(trips):
                    if x.sum() > 0.1:
                        x = x[:] / 2
            return x

        with mock.patch.object(layout, "snapshot", wraps=layout.snapshot) as counted:
            agrees(shrink, (ramp(4), paddle.to_tensor(True)), backend="paddle")
        return counted.call_count

    assert snapshots_for(40) < 5 * snapshots_for(10)


def far_bound_and_near_break(x):
    for i in range(MILLION):
        if i == 300:
            break
        x = x + 1
    return x


def far_assertion(x):
    step, table = 0, dict.fromkeys(range(120))
    while table:
        assert step < MILLION
        x, step = x + table.popitem()[0], step + 1
    return x


def part_of_a_long_generator(x):
    source = numbers()
    for _ in range(10):
        for _ in range(20):
            x = x + next(source)
    return x + sum(itertools.islice(source, 200))


def heavy_first_trip(x):
    for i in range(200):
        x = count_up(x, 1 if i else 400)
    return x


def one_heavy_layer_among_light_ones(x):
    for count in [1, 200, *[1] * 20]:
        x = count_up(x, count)
    return x


def size_that_doubles(x):
    size = 4
    while size < 1024:
        x, size = count_up(x, 30), size * 2
    return x


def tokenizer_that_truncates(x):
    ids = []
    for letter in "some words " * 10_000:
        if letter != " ":
            ids.append(ord(letter))
        if len(ids) >= 200:
            break
    return x + sum(ids)


def many_short_blind_loops(x):
    for _ in range(100):
        word = "abc"
        while word != "":
            word = word[1:]
    return x + 1


def stop_on_a_tensor_after_a_least_length(x):
    for i in range(MILLION):
        x = x + 1
        if i > 50:  # noqa: SIM102
            if x.sum() > 200:
                break
    return x


@pytest.mark.parametrize(
    "function",
    [
        far_bound_and_near_break,
        far_assertion,
        part_of_a_long_generator,
        heavy_first_trip,
        one_heavy_layer_among_light_ones,
        size_that_doubles,
        tokenizer_that_truncates,
        many_short_blind_loops,
        stop_on_a_tensor_after_a_least_length,
        lambda x: count_up(x, 950),
    ],
)
def test_a_loop_that_ends_within_the_limits_is_one_graph(function):
    agrees(function, (ramp(2),), backend="paddle")


@pytest.mark.parametrize(
    ("limit", "words"), [("MOST_OPS", "20 tensor ops"), ("MOST_CALLS", "20 Python operations")]
)
def test_code_without_a_loop_meets_the_limits_themselves(monkeypatch, limit, words):
    def tree(x, depth):
        return tree(x + 1, depth - 1) + tree(x, depth - 1) if depth else x

    monkeypatch.setattr(limits, limit, 20)
    assert refusal(tree, 5) == f"the code takes more than {words}"
    agrees(tree, (ramp(2), 5), graphs=0, breaks=["too-large"])


def test_endless_recursion_ends_as_in_eager(monkeypatch):
    def descend(x):
        return descend(x + 1)

    monkeypatch.setattr(limits, "MOST_OPS", 100_000)
    assert refusal(descend) == f"calls are nested more than {sys.getrecursionlimit():,} deep"
    agrees(descend, (ramp(2),), graphs=0, breaks=["too-large"])
    monkeypatch.setattr(limits, "MOST_FRAMES", 100)
    assert refusal(descend) == "calls are nested more than 100 deep"


def test_a_recursion_without_tensor_ops_is_given_up():
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    reason = refusal(lambda x: x * fibonacci(40))
    assert reason == "a recursion has made 300 calls, and no tensor op"
    agrees(lambda x: x * fibonacci(10), (ramp(2),))


def test_a_long_loop_after_a_break_is_interpreted_only_once(monkeypatch):
    def f(x):
        x = paddle.tanh(x)
        time.time()
        for _ in range(2000):
            x = x + 1
        return x

    runs, run = [], EagerMachine.run
    monkeypatch.setattr(EagerMachine, "run", lambda *args: runs.append(run(*args)))
    agrees(f, *[(ramp(2),)] * 3, breaks=["unknown-function", "too-large"])
    assert len(runs) == 1


def endless_with_a_break(x):
    time.time()
    return endless_with_a_break(x + 1)


def tree_with_a_break(x, depth=8):
    if not depth:
        time.time()
        return x + 1
    return tree_with_a_break(tree_with_a_break(x, depth - 1), depth - 1)


@pytest.mark.parametrize("function", [endless_with_a_break, tree_with_a_break])
def test_a_recursion_with_a_break_is_not_compiled_for_ever(monkeypatch, function):
    monkeypatch.setattr(cache, "MOST_PAUSED_FRAMES", 50)
    calls = [(ramp(2),)] * 2
    report = agrees(function, *calls, graphs=None, breaks=["unknown-function", "too-large"])
    assert 0 < len(report.graphs) < 10


@pytest.mark.parametrize(
    ("limit", "breaks"),
    [("control.paths._MOST_FORKS", ["paths-disagree"]), ("segments._MOST_RESTARTS", ["too-large"])],
)
def test_tests_on_tensors_are_limited(monkeypatch, limit, breaks):
    def halve(x):
        while x.sum() > 0.5:
            x = x / 2
        return x

    monkeypatch.setattr(f"oarlock.capture.{limit}", 0)
    agrees(halve, (ramp(2),), graphs=None, breaks=breaks)
