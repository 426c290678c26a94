"""Memory is not written over while something still needs it."""

import numpy as np
import paddle
import pytest
from graphs import compiled, loop, sample, trace

import oarlock
from oarlock.codegen import compiler
from oarlock.codegen.host.workspace import Arena
from oarlock.graph import DType
from oarlock.ops import primitives as p
from oarlock.schedule.plan import plan


def through_a_branch(a, count):
    return a.clone() if count > 0 else a * 3


def through_a_loop(a, count):
    old, other = a * 3, a.clone()
    while count > 0:
        old, other, count = other, old, count - 1
    return old


def through_a_list(a, count):
    items = [a.clone()]
    while count > 0:
        items.append(items[-1] * 2)
        count = count - 1
    return items[0]


def through_a_host_call(a, count):
    return paddle.as_real(paddle.as_complex(a)).clone()


def by_a_later_kernel(a, b, old):
    a.add_(paddle.ones_like(a))
    b.add_(old)


def at_another_point(a, b, old):
    a.add_(old.reshape([2, 200]).T)


@pytest.mark.parametrize(
    ("keep", "host_calls"),
    [(through_a_branch, 0), (through_a_loop, 0), (through_a_list, 0), (through_a_host_call, 2)],
)
@pytest.mark.parametrize("write", [by_a_later_kernel, at_another_point])
def test_a_copy_of_an_input_keeps_its_contents_when_the_input_is_written(keep, host_calls, write):
    def update(a, b, count):
        write(a, b, keep(a, count))

    function, found = oarlock.to_static(update, full_graph=True), []
    for run in (update, function):
        a, b = (paddle.to_tensor(sample((200, 2), seed=seed)) for seed in (0, 1))
        run(a, b, paddle.to_tensor(3))
        found.append([a.numpy(), b.numpy()])
    np.testing.assert_array_equal(*found)
    (compilation,) = function._engine.compilations
    assert len(compilation.program.host_calls) == host_calls and not function._engine.fallbacks


def products(x):
    square = p.matmul(x, x)
    return p.matmul(p.matmul(square, x), square)


def test_the_checked_mode_finds_temporaries_that_overlap(monkeypatch):
    take = Arena.take
    monkeypatch.setenv("OARLOCK_CHECKED", "1")
    monkeypatch.setattr(Arena, "take", lambda arena, storage, size: take(arena, storage, size // 2))
    with pytest.raises(AssertionError, match="over other memory"):
        compiled(trace(products, sample((8, 8))))


def test_the_checked_mode_finds_a_temporary_that_is_freed_early(monkeypatch):
    def hasty(schedule):
        made = plan(schedule)
        made.steps[0].last_uses += [view.storage for view in made.steps[0].work.places]
        return made

    monkeypatch.setenv("OARLOCK_CHECKED", "1")
    monkeypatch.setattr(compiler, "plan", hasty)
    with pytest.raises(AssertionError, match="after its last use"):
        compiled(trace(products, sample((8, 8))))
    monkeypatch.setattr(compiler, "check_plan", lambda steps: None)  # The arena checks it too.
    with pytest.raises(AssertionError, match="still in use"):
        compiled(trace(products, sample((8, 8))))


def test_the_checked_mode_finds_a_temporary_that_is_freed_between_trips(monkeypatch):
    def repeated(x):
        square = p.matmul(x, x)
        return loop(lambda y: [p.constant(False, DType.BOOL), p.matmul(y, square)], [x])

    def hasty(schedule):
        made = plan(schedule)
        first, step, *_ = made.steps
        step.blocks[0].made.add(first.work.places[-1].storage)
        return made

    monkeypatch.setenv("OARLOCK_CHECKED", "1")
    monkeypatch.setattr(compiler, "plan", hasty)
    with pytest.raises(AssertionError, match="next trip"):
        compiled(trace(repeated, sample((8, 8))))
