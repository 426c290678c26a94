"""Values that are nearly alike stay apart, in guards, in merges and in the graph."""

import collections
import functools
import itertools
import operator
import types

import numpy as np
import paddle
import pytest
from harness.twins import agrees, ramp, tensor
from paddle.optimizer import lr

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


@pytest.mark.parametrize(
    ("dtype", "kind", "graphs"),
    [("int64", np.float32, 3), ("bool", np.int64, 3), ("float32", np.float32, 2)],
)
def test_a_numpy_scalar_that_varies_promotes_no_tensor(dtype, kind, graphs):
    calls = [(UP.astype(dtype), kind(value)) for value in (1.5, 2.5, 3.5)]
    agrees(lambda x, k: (x * k, k + x, x == k), *calls, graphs=graphs)


def counted_at(x, counts):
    np.add.at(counts, [0, 0], 1)
    return x * float(counts[0])


def counted_in_a_branch(x, _):
    counts = np.zeros(2, "float32")
    if x.sum() > 0:
        np.add.at(counts, [0, 0], 1)
    return x + paddle.to_tensor(counts)


def resized(x, counts):
    counts.resize((2, 1))
    return x * counts.ndim


def written_through_a_view_at_a_break(x, _):
    whole = np.zeros(3)
    part = whole[1:]
    part[0] = x.sum().item()
    return whole


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (counted_at, ["outside-state"]),
        (counted_in_a_branch, ["outside-state"]),
        (resized, ["outside-state"]),
        (written_through_a_view_at_a_break, ["varying-value"]),
    ],
)
def test_a_write_to_an_array_is_made_once_and_in_its_memory(function, breaks):
    agrees(function, (UP, np.zeros(2)), (DOWN, np.ones(2)), graphs=None, breaks=breaks)


def test_an_array_that_a_varying_call_hands_back_is_the_same_array():
    def f(x, step):
        first = np.zeros(2)
        second, _ = np.broadcast_arrays(first, step)
        first += 1
        return x + 1, second + 0

    agrees(f, (UP, 1), (UP, 2), (UP, 3), graphs=None, breaks=["outside-state"])


def test_a_partial_keeps_its_attributes():
    given = functools.partial(paddle.scale, scale=2.0)
    compiled = oarlock.to_static(lambda x: given(x) * getattr(given, "gain", 0), full_graph=True)
    assert compiled(UP).tolist() == [0, 0]
    for gain in (1, 2, 3):
        given.gain = gain
        assert compiled(UP).tolist() == [2 * gain, 4 * gain]


class Packed(collections.namedtuple("Packed", "data steps")):
    @functools.cached_property
    def doubled(self):
        return self.data * 2


def tagged_in_a_branch(x):
    packed = Packed(x, 1)
    if x.sum() > 0:
        packed.tag = 2
    return packed, vars(packed)


@pytest.mark.parametrize("function", [tagged_in_a_branch, lambda x: (p := Packed(x, 1), p.doubled)])
def test_a_tuple_is_given_an_attribute(function):
    agrees(function, (UP,), (DOWN,), graphs=None, breaks=["outside-state"])


def test_the_items_of_a_tuple_with_attributes_are_guarded():
    def f(packed):
        if hasattr(packed, "uses"):
            packed.uses += 1
        return packed.data * packed.steps

    compiled = oarlock.to_static(f, full_graph=True)
    assert compiled(Packed(UP, 2)).tolist() == [2, 4]
    for steps, x in enumerate((UP, DOWN, UP), 1):
        packed = Packed(x, steps)
        packed.uses = steps
        assert compiled(packed).tolist() == (x * steps).tolist() and packed.uses == steps + 1


def test_to_tensor_follows_a_default_dtype_that_the_call_sets():
    def f(x):
        paddle.set_default_dtype("float64")
        try:
            return x + 1, paddle.to_tensor(0.1), paddle.ones([1])
        finally:
            paddle.set_default_dtype("float32")

    agrees(f, (UP,), (DOWN,), graphs=None, breaks=["outside-state"])


def test_a_cached_function_runs_in_the_grad_mode_of_its_caller():
    def f(x, factor):
        with paddle.no_grad():
            table = scaled(factor)
        return x * table

    weight = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    scaled = functools.cache(lambda factor: weight * factor)
    compiled = oarlock.to_static(f, full_graph=True)
    assert all(compiled(UP, factor).stop_gradient for factor in (1, 2, 3))


def test_the_methods_of_dict_give_a_plain_dict():
    def f(x, table):
        plain = dict.copy(table), dict.__or__(table, {"b": x})
        return x + 1, plain, table.copy(), {"b": x} | table

    tables = collections.OrderedDict(a=1), collections.defaultdict(list, a=1)
    agrees(f, *[(UP, table) for table in tables], graphs=2)


def test_iterators_pass_for_their_own_classes():
    def f(x):
        made = itertools.chain(x), itertools.islice(x, 1), itertools.combinations(x, 2)
        made += itertools.count(), itertools.cycle(x), (row for row in x)
        return x + 1, [
            (type(iterator), isinstance(iterator, types.GeneratorType)) for iterator in made
        ]

    agrees(f, (UP,))


def test_iterators_know_how_many_items_are_left():
    def f(x):
        made = iter([1, 2]), iter(range(3)), iter({1: 2}), reversed((1, 2)), itertools.repeat(0, 5)
        return x + 1, [(next(iterator), operator.length_hint(iterator)) for iterator in made]

    agrees(f, (UP,), graphs=None, breaks=["unknown-function"])
