"""Values that are nearly alike stay apart, in guards, in merges and in the graph."""

import collections

import paddle
import pytest
from paddle.optimizer import lr
from twins import agrees, ramp, tensor

import oarlock

UP, DOWN = tensor(1.0, 2.0), tensor(-1.0, -2.0)
MULTIPLIER = 6364136223846793005


def test_equal_ranges_with_other_ends_are_told_apart():
    agrees(lambda x, steps: x * steps.stop, (UP, range(0, 4, 2)), (UP, range(0, 3, 2)), graphs=2)


def test_frozensets_that_print_alike_are_told_apart():
    first, second = (frozenset([type("Gain", (), {"value": value})]) for value in (2, 3))
    agrees(lambda x, gains: x * next(iter(gains)).value, (UP, first), (UP, second), graphs=2)


def test_an_int_that_varies_grows_past_64_bits():
    calls = [(UP, seed) for seed in (1, 2, 3, 77)]
    agrees(lambda x, seed: x * ((seed * MULTIPLIER + 1) % 1000), *calls, graphs=2)


def test_an_int_that_was_small_when_compiled_grows_past_64_bits():
    calls = [(UP, n) for n in (1, 2, 2**20, 2**40 + 7, 2**50 + 3)]
    agrees(lambda x, n: x * (n * n % 1000), *calls, graphs=3)


def test_a_generator_of_random_ints_does_not_keep_recompiling():
    def f(x, state):
        for _ in range(6):
            state = (state * 31 + 12345) % 2**57
        return x * (state % 1000)

    agrees(f, *[(UP, seed * MULTIPLIER % 2**57) for seed in range(1, 20)], graphs=2)


def test_arithmetic_on_a_size_grows_past_64_bits():
    calls = [(ramp(length),) for length in (2, 3, 5)]
    agrees(lambda x: x * (len(x) * MULTIPLIER % 1000), *calls, graphs=2)


def bounded(x):
    recent = collections.deque([1], 1) if x.sum() > 0 else collections.deque([1], 3)
    recent.append(2)
    return x * len(recent)


def equal_keys(x):
    table = {1: x} if x.sum() > 0 else {1.0: x}
    return [x.astype("int32") * key for key in table]


def key_set_again(x):
    losses = {}
    if x.sum() > 0:
        losses["extra"] = x
    losses["main"] = x * 2
    losses["extra"] = x * 3
    return list(losses.values())


@pytest.mark.parametrize("function", [bounded, equal_keys, key_set_again])
def test_containers_that_differ_in_more_than_their_values(function):
    agrees(function, (UP,), (DOWN,))


def keys_added(x, table):
    if x.sum() > 0:
        table["c"], table["d"] = 1, 2
    else:
        table["d"], table["c"] = 3, 4


def key_moved(x, table):
    if x.sum() > 0:
        table["a"] = table.pop("a")


@pytest.mark.parametrize("function", [keys_added, key_moved])
def test_the_order_of_an_older_dict_may_depend_on_the_path(function):
    calls = [(x, {"a": 1, "b": 2}) for x in (UP, DOWN)]
    agrees(function, *calls, breaks=["paths-disagree"])


def test_keys_that_a_dict_has_may_be_set_in_any_order():
    agrees(keys_added, *[(x, {"c": 0, "d": 0}) for x in (UP, DOWN)])


def reshaped(tensor):
    tensor.reshape_([2, 1])


def stopped(tensor):
    tensor.stop_gradient = True


def started(tensor):
    tensor.stop_gradient = False


@pytest.mark.parametrize("change", [reshaped, stopped, started])
def test_a_change_to_a_tensor_that_may_be_another_one(change):
    def both(x):
        weight = paddle.ones([2])
        weight.stop_gradient = change is started
        first = x * weight
        either = first if x.sum() > 0 else x + weight
        return first, either

    def first_is_seen(x):
        first, either = both(x)
        change(either)
        return first * 2, first.stop_gradient

    def first_is_dropped(x):
        either = both(x)[1]
        change(either)
        return either * 2, either.stop_gradient

    # Behind the break the tensor is an input, which only real code can take off the tape.
    breaks = ["aliased-write", "autograd-state"] if change is stopped else ["aliased-write"]
    agrees(first_is_seen, (UP,), (DOWN,), graphs=None, breaks=breaks)
    agrees(first_is_dropped, (UP,), (DOWN,))


@pytest.mark.parametrize(
    "make",
    [
        lambda function: lr.MultiplicativeDecay(1.0, function),
        lambda function: lr.CyclicLR(0.1, 1.0, 4, scale_fn=function),
    ],
)
def test_a_scheduler_calls_the_users_function_in_its_turn(make):
    def rates(wrap):
        factors = [0.5]
        scheduler = make(lambda epoch: factors[0])

        def step(x):
            factors[0] *= 0.9
            scheduler.step()
            return x * scheduler.last_lr

        run = wrap(step)
        return [run(UP).tolist()[0] for _ in range(3)]

    assert rates(oarlock.to_static) == pytest.approx(rates(lambda step: step))


def test_a_scheduler_with_a_plain_formula_compiles_once():
    scheduler = lr.MultiplicativeDecay(1.0, lambda epoch: 0.5)
    step = oarlock.to_static(lambda x: (scheduler.step(), x * scheduler.last_lr)[1])
    assert [step(paddle.ones([])).item() for _ in range(3)] == [0.5, 0.25, 0.125]
    assert step.get_traced_count() == 1
