"""State that is not in plain objects: shared memory, caches, finalizers, classes and iterators."""

import collections
import decimal
import functools
import itertools
import os
import sys
import tempfile
import types
import weakref

import numpy as np
import paddle
import pytest
from harness.comparing import Snapshot
from harness.twins import agrees, observed, ramp, tensor
from paddle.static import InputSpec

import oarlock
from oarlock.api.explaining.report import report_of


def both(run):
    """`run` gets the decorator to apply. Gives the names of the breaks."""
    made = []

    def compile_(function, **options):
        made.append(oarlock.to_static(function, **options))
        return made[-1]

    assert Snapshot(run(compile_)) == Snapshot(run(lambda function, **_: function))
    return {cause.name for function in made for cause in report_of(function._engine).breaks}


# Memory


def test_an_array_shows_a_write_to_its_tensor():
    def f(x, array):
        before = float(array.sum())
        x[1:].add_(paddle.ones([2]))
        return before, float(array[::-1].sum()), paddle.to_tensor(array) + 1

    def run(compile_):
        compiled, array = compile_(f), np.zeros(3, "float32")
        apart = compiled(paddle.zeros([3]), array)
        return apart, [compiled(paddle.from_dlpack(array), array) for _ in range(2)]

    assert "overlapping-inputs" in both(run)
    agrees(f, (ramp(3), np.ones(3, "float32")))


def test_a_tensor_shows_a_write_to_its_array():
    def f(x):
        y = x * 2
        array, before = np.from_dlpack(y), y + 1
        array[0] = 7
        middle = y + 1
        y.scale_(2.0)
        return before, middle, array.tolist()

    both(lambda compile_: [compile_(f)(ramp(3))])


def test_arrays_that_the_call_makes_share_memory():
    def f(x, count):
        table = np.arange(12.0).reshape(3, 4)
        return x + 1, table, table.T[::-1, 1], table[:count]

    def run(compile_):
        compiled = compile_(f)
        results = [compiled(ramp(2), count) for count in (1, 1, 2, 3)]
        for step, (_, table, _, _) in enumerate(results):
            table += step + 1
        return results

    assert both(run) == {"outside-state"}
    agrees(f, (ramp(2), 1))


# Caches


@pytest.mark.parametrize("options", [{"maxsize": None}, {"maxsize": 2, "typed": True}])
def test_a_cached_function_runs_where_and_when_it_does_in_eager(options):
    def run(compile_):
        log = []

        @functools.lru_cache(**options)
        def table(size, scale=1):
            log.append(size)
            return paddle.randn([size]) * scale

        def f(size):
            log.append("before")
            return paddle.randn([1]), table(1, scale=2), table(size), paddle.randn([1])

        paddle.seed(0)
        compiled = compile_(f, full_graph=True)
        results = [compiled(size) for size in (2, 2, 3, 3, 2)]
        table.cache_clear()
        return results, compiled(2), compiled(2), log, tuple(table.cache_info())

    assert both(run) == {"cache-miss"}


class Masked(paddle.nn.Layer):
    @functools.cache  # noqa: B019
    def mask(self, size):
        return paddle.tril(paddle.ones([size, size]))

    def forward(self, x):
        self.calls = 1
        return x @ self.mask(x.shape[0]) if x.sum() > -9 else x


def test_a_warm_cache_is_one_graph():
    layer = Masked()
    calls = [(ramp(size),) for size in (2, 3, 4)]
    for (x,) in calls:
        layer(x)
    agrees(lambda x: layer(x), *calls, input_spec=[InputSpec([None])], graphs=2)


def test_a_cache_in_a_branch_is_compiled_again_once_it_is_warm():
    layer, x = Masked(), ramp(2)
    compiled = oarlock.to_static(lambda x: layer(x), full_graph=True)
    assert [compiled(x).tolist() for _ in range(2)] == [layer(x).tolist()] * 2
    assert compiled._engine.compilations[-1].trace.stop is None
    assert compiled.get_traced_count() == 2


def test_a_cold_cache_can_be_saved(tmp_path):
    table = functools.cache(lambda size: paddle.arange(size).astype("float32"))
    oarlock.save(lambda x: x + table(2), tmp_path / "m", [InputSpec([2])])
    assert oarlock.load(tmp_path / "m")(paddle.ones([2])).tolist() == [1, 2]


# Lifetimes


class Noisy:
    def __del__(self):
        print("freed")


def guarded():
    try:
        yield 1
        yield 2
    finally:
        print("closed")


def left_early(x):
    for step in guarded():
        x = x + step
        break
    print("after")
    return x * 2


def left_after_a_break(x):
    for _ in guarded():
        x.numpy()
        break
    print("after")
    return x * 2


def kept_to_the_end(x):
    steps, held = guarded(), Noisy()
    x = x + next(steps)
    x = x * 2 if x.sum() > 0 else x
    x.numpy()
    print("last")
    del held
    print("very last")
    return x


def weakly_held(x):
    y = x + 1
    reference = weakref.ref(y)
    x.numpy()
    alive = reference() is not None
    y = None
    return alive, reference() is None


def in_a_folder(x):
    folder = tempfile.TemporaryDirectory()
    path = folder.name
    x.numpy()
    return os.path.exists(path), x + 1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    "function", [left_early, left_after_a_break, kept_to_the_end, weakly_held, in_a_folder]
)
def test_an_object_is_freed_where_cpython_frees_it(function, capsys):
    def run(compile_):
        compiled = compile_(function)
        return [(compiled(ramp(2)), capsys.readouterr().out) for _ in range(2)]

    assert "internal-error" not in both(run)


def test_an_older_object_is_freed_where_it_is_replaced(capsys):
    def f(x, state, reference):
        state["noisy"] = None
        print("after")
        state["tensor"] = None
        return x + 1, reference() is None

    def run(compile_):
        state = {"noisy": Noisy(), "tensor": ramp(2)}
        return compile_(f)(ramp(2), state, weakref.ref(state["tensor"])), capsys.readouterr().out

    assert both(run) == {"outside-state"}


def test_a_callee_finds_the_variables_of_its_caller():
    def interpolate(text):
        return text.format(**sys._getframe(1).f_locals)

    def f(x):
        rate = 3
        return x + 1, interpolate("{rate}")

    agrees(f, (ramp(2),), graphs=None, breaks=["unsupported-code"])


# Classes, contexts and identity


def test_a_change_of_a_name_or_of_bases_is_seen():
    def run(compile_):
        first, second = (type(f"Base{k}", (), {"scale": k}) for k in (2, 3))
        cls = type("Old", (first,), {})
        compiled = compile_(lambda x, item: (x * item.scale, type(item).__name__))
        results = [compiled(ramp(2), cls())]
        cls.__name__ = "New"
        results.append(compiled(ramp(2), cls()))
        cls.__bases__ = (second,)
        return results, compiled(ramp(2), cls())

    assert not both(run)


def test_the_context_of_decimal_is_seen():
    def run(compile_):
        compiled = compile_(lambda x: x * float(decimal.Decimal(1) / 3))
        with decimal.localcontext(prec=2):
            rough = compiled(ramp(2))
        return rough, compiled(ramp(2))

    assert not both(run)


def test_equal_values_are_told_apart():
    def run(compile_):
        compiled = compile_(lambda a, b: (a is b, a is not marker))
        copy, large = "".join(["no ", "name"]), int("1000")
        pairs = [(marker, marker), (marker, copy), (copy, copy), (copy, marker), (marker, marker)]
        pairs += [(large, large), (large, int("1000")), (large, large)]
        return [compiled(*pair) for pair in pairs]

    marker = "no name"
    assert not both(run)


def test_a_method_that_is_overridden_on_one_tensor_is_seen():
    def run(compile_):
        compiled, x = compile_(lambda x: x.sum()), ramp(3)
        plain = compiled(x)
        x.sum = lambda: x.max()
        return plain, compiled(x), compiled(ramp(3))

    assert not both(run)


# Iterators


def test_the_iterators_of_containers_pass_for_cpythons():
    def f(x):
        table, queue = {"a": x}, collections.deque([x])
        containers = [x], (x,), "ab", range(2), {1}, table, table.items(), queue, x
        made = [*map(iter, containers), *map(reversed, ([x], (x,), table.values(), queue))]
        return x + 1, [type(iterator) for iterator in made]

    agrees(f, (ramp(2),))


def test_an_iterator_that_the_call_returns_is_cpythons():
    def f(x):
        rows = enumerate(zip(x, [1, 2], strict=True))
        next(rows)
        return rows, map(abs, [x]), filter(None, [0, 3]), itertools.count(2)

    def run(compile_):
        made = *compile_(f)(ramp(2)), compile_(lambda x: itertools.chain([x]))(ramp(2))
        return [(type(iterator), next(iterator)) for iterator in made]

    assert both(run) == {"unsupported-code"}


def test_an_iterator_of_itertools_outlives_an_exception():
    def f(x):
        quotients = itertools.starmap(divmod, [(1, 0), (7, 2)])
        try:
            next(quotients)
        except ZeroDivisionError:
            x = x + 1
        return x, list(quotients)

    agrees(f, (ramp(2),), graphs=None, breaks=["outside-state"])


@pytest.mark.parametrize(
    ("container", "change"),
    [
        (collections.deque([1, 2]), lambda queue, item: item < 3 and queue.append(3)),
        (collections.deque([1, 2]), lambda queue, item: queue.rotate()),
        (collections.deque([1, 2]), lambda queue, item: queue.__setitem__(1, 5)),
        (collections.OrderedDict(a=1, b=2), lambda table, key: table.move_to_end(key)),
        ({"a": 1, "b": 2}, lambda table, key: table.update({key + "x": table.pop(key)})),
    ],
)
def test_a_container_that_changes_in_a_loop_over_it(container, change):
    def f(x, items):
        for item in items:
            print(item)
            change(items, item)
        return x + 1

    expected = {"raises", "outside-state"}
    compiled = oarlock.to_static(f)
    assert observed(compiled, (tensor(1.0), container)) == observed(f, (tensor(1.0), container))
    assert {cause.name for cause in report_of(compiled._engine).breaks} <= expected


# Attributes


def test_attributes_that_a_branch_sets_first_keep_their_order():
    def f(x, state):
        if x.sum() > 0:
            state.early = x
        state.middle, state.early = 1, x + 1

    calls = [(x, types.SimpleNamespace()) for x in (ramp(2), -ramp(2))]
    agrees(f, *calls, graphs=None, breaks=["paths-disagree"])
    agrees(f, *[(x, types.SimpleNamespace(middle=0, early=0)) for x, _ in calls])


def test_a_new_object_keeps_its_dict_over_a_break():
    def f(x):
        state = types.SimpleNamespace(first=1)
        attributes = vars(state)
        attributes["second"] = x.numpy()
        other = types.SimpleNamespace()
        return state, vars(other), other

    agrees(f, (ramp(2),), graphs=None, breaks=["tensor-to-python"])
    _, attributes, other = oarlock.to_static(f)(ramp(2))
    assert attributes is vars(other)


def test_a_key_of_a_dict_of_attributes_is_compared_as_often_as_in_eager():
    class Key:
        def __hash__(self):
            return hash("scale")

        def __eq__(self, other):
            print("compared")
            return False

    holder = type("Holder", (), {})()
    vars(holder)[Key()] = 0
    holder.scale = 2

    def run(compile_):
        compiled = compile_(lambda: holder.scale)
        return [observed(compiled, ()).content["printed"].content for _ in range(2)]

    assert both(run) == {"outside-state"}


# Sets


def test_a_set_that_is_made_or_changed_has_eagers_order():
    def f(x, older):
        made = {size * 8 for size in range(12)}
        made -= {0, 8, 16, 24, 32, 40, 48, 56}
        older.discard(0)
        older.update([24, 1])
        return x + 1, made, made | {7, 15} | set(range(64, 0, -16)), older

    def run(compile_):
        older = {*range(0, 160, 8)}
        older -= {*range(24, 140, 8)}
        return [list(items) for items in compile_(f)(ramp(2), older)[1:]]

    assert not both(run)


@pytest.mark.parametrize("aggregate", [sorted, min, max, sum, any, all])
def test_an_aggregate_of_an_older_set_needs_no_order(aggregate):
    def f(x, seen):
        seen.add(x.shape[0])
        return x + 1, aggregate(seen)

    def run(compile_):
        compiled, seen = compile_(f), {8, 0}
        return [compiled(ramp(size), seen)[1] for size in (2, 16, 2)]

    assert not both(run)


def test_an_older_set_is_read_in_eagers_order_after_a_change():
    def run(compile_):
        older = {*range(0, 160, 8)}
        older -= {*range(24, 140, 8)}
        return compile_(lambda: (older.add(3), list(older), older.pop(), list(older)))()

    assert both(run) == {"outside-state"}
