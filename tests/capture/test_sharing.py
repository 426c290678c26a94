"""Whether `reshape` gives a view or a copy hangs on sizes, which a graph may leave free."""

import paddle
import pytest
from harness.twins import agrees, observed, ramp
from paddle.static import InputSpec

import oarlock

FREE = {"input_spec": [InputSpec([None, None])]}
# Each gives a view of an input of one of the two shapes, and a copy of the other.
TAKERS = {
    "turned": (lambda x: x.T.reshape([-1]), (3, 4), (1, 4)),
    "flattened": (lambda x: x.T.flatten(), (3, 4), (3, 1)),
    "cut": (lambda x: x[:, :4].reshape([-1]), (3, 6), (3, 4)),
    "every other": (lambda x: x[:, ::2].reshape([-1]), (3, 5), (3, 6)),
    "contiguous": (lambda x: x[:, :4].contiguous(), (3, 6), (3, 4)),
}


@pytest.fixture(params=[(name, step) for name in TAKERS for step in (1, -1)], ids=str)
def case(request):
    name, step = request.param
    take, *shapes = TAKERS[name]
    first, second = shapes[::step]
    larger = (first[0] + 2 * (first[0] > 1), first[1])
    return take, [(ramp(*shape),) for shape in (first, second, larger, first)]


def test_a_write_to_the_source_reaches_only_a_view(case):
    take, calls = case

    def function(x):
        doubled = x * 2
        flat = take(doubled)
        doubled.add_(paddle.ones([]))
        return flat * 1

    agrees(function, *calls, graphs=2, **FREE)


def test_a_write_to_the_result_reaches_the_source_only_from_a_view(case):
    take, calls = case

    def function(x):
        take(x).scale_(2.0)
        return x * 1

    agrees(function, *calls, graphs=2, **FREE)


def test_the_caller_gets_a_view_where_eager_gives_one(case):
    take, calls = case
    compiled = oarlock.to_static(take, **FREE)
    for (x,) in calls:
        ours, theirs = x.clone(), x.clone()
        compiled(ours).scale_(2.0)
        take(theirs).scale_(2.0)
        assert ours.tolist() == theirs.tolist()
    assert not compiled._engine.fallbacks


def test_a_write_to_a_result_that_has_left_a_branch():
    def function(x):
        flat = x.T.reshape([-1])
        if x[0, 0] > 5:
            flat = flat + 1
        flat.scale_(2.0)
        return x * 1

    compiled = oarlock.to_static(function, **FREE)
    for shape in [(3, 4), (1, 4)]:
        assert compiled(ramp(*shape)).tolist() == function(ramp(*shape)).tolist()


def test_one_graph_serves_all_sizes_if_nothing_shows_the_difference(case):
    take, calls = case
    agrees(lambda x: take(x) * 2, *calls, **FREE)


@pytest.mark.parametrize("step", [1, -1])
def test_is_contiguous_follows_the_sizes(step):
    calls = [(ramp(3, columns),) for columns in (4, 6, 7)][::step]
    agrees(lambda x: x * x[:, :4].is_contiguous(), *calls, graphs=2, **FREE)


@pytest.mark.parametrize("is_from_data", [False, True])
@pytest.mark.parametrize("writes_the_view", [False, True])
@pytest.mark.parametrize(
    "take",
    [
        lambda x: x,
        lambda x: x[:, 1:],
        lambda x: x.T,
        lambda x: x.reshape([-1]),
        lambda x: x.flip(0),
    ],
)
def test_a_view_that_is_empty_only_in_the_trace_is_a_view(take, writes_the_view, is_from_data):
    def function(x, start):
        part = take(x[start:] if is_from_data else x[3:])
        (part if writes_the_view else x).scale_(2.0)
        return x * 1, part * 1

    calls = [(ramp(rows, 2), paddle.to_tensor(start)) for rows, start in [(3, 0), (5, 1), (6, 3)]]
    specs = [InputSpec([None, 2]), InputSpec([], "int64")]
    agrees(function, *calls, graphs=None, input_spec=specs)


@pytest.mark.parametrize("writes_the_result", [False, True])
def test_a_reshape_is_a_break_if_data_decides_what_a_write_reaches(writes_the_result):
    def function(x, start):
        flat = x[:, start:].reshape([-1])
        (flat if writes_the_result else x).scale_(2.0)
        return x * 1, flat * 1

    calls = [(ramp(3, 4), paddle.to_tensor(start)) for start in (1, 0)]
    for x, start in calls:
        compiled = oarlock.to_static(function)
        assert observed(compiled, (x, start)) == observed(function, (x, start))
    agrees(function, calls[0], graphs=None, breaks=["aliased-write"])


def test_it_is_none_if_the_source_is_gone_or_the_rows_are_whole():
    def function(x, start):
        flat, rows = (x * 2)[:, start:].reshape([-1]), x[start:].reshape([-1])
        return flat.scale_(2.0), rows.scale_(3.0) * 1

    agrees(function, *[(ramp(3, 4), paddle.to_tensor(start)) for start in (1, 0)])
