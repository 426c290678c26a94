"""Every schedule of a kernel gives its answer, and a plan can be read and checked."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import sample, softmax, trace

from oarlock.codegen.cpu.blocking import ConstantPacker
from oarlock.codegen.cpu.schedules import candidates
from oarlock.codegen.cpu.target import chosen_target
from oarlock.ops import primitives as p
from oarlock.runtime.kernel_runner import run_launch
from oarlock.schedule.checker import check_plan
from oarlock.schedule.kernel import Launch
from oarlock.schedule.plan import plan
from oarlock.schedule.printer import format_plan
from oarlock.schedule.scheduler import schedule

TARGET = replace(chosen_target(), cache_bytes=2**16)  # Small products then have several blocks.
WEIGHTS = sample((90, 150), seed=7)


def planned(function, *arrays):
    return plan(schedule(trace(function, *arrays), TARGET, ConstantPacker(TARGET).pack))


def depthwise(x, weights):
    return p.reduce_sum(p.windows(x, (9,), (3,), (1,), (1,)) * weights, [2])


KERNELS = {
    "matmul": (
        lambda a, b: p.maximum(p.matmul(a, b), 0),
        lambda a, b: np.maximum(a @ b, 0),
        [(61, 90), (90, 150)],
        4,
    ),
    "prepacked": (
        lambda a: p.matmul(a, p.constant(WEIGHTS, a.dtype)),
        lambda a: a @ WEIGHTS,
        [(20, 90)],
        2,
    ),
    "map": (lambda a, b: p.transpose(a, [1, 0]) + b, lambda a, b: a.T + b, [(37, 70), (70, 37)], 3),
    "reduction": (
        lambda x: softmax(x, 1),
        lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
        [(19, 45)],
        3,
    ),
    "stencil": (
        depthwise,
        lambda x, weights: sum(x[:, i : i + 9, None] * weights[i] for i in range(3)),
        [(1, 11, 20), (3, 20)],
        5,
    ),
}


@pytest.mark.parametrize(("function", "meaning", "shapes", "count"), KERNELS.values(), ids=KERNELS)
def test_every_candidate_gives_the_same_answer(function, meaning, shapes, count):
    inputs = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
    steps = planned(function, *inputs)
    (launch,) = (step.work for step in steps.steps if isinstance(step.work, Launch))
    (result,) = (view.storage for view in launch.places if view.storage.is_owned)
    schedules = set(candidates(launch.kernel, TARGET))
    assert len(schedules) == count
    for candidate in schedules:
        got = np.full(result.shape, np.nan, "float32")
        arrays = dict(zip(steps.schedule.params, inputs, strict=True)) | {result: got}
        run_launch(launch, candidate, TARGET, arrays, parts=3)
        np.testing.assert_allclose(got, meaning(*inputs), 1e-4, 1e-4, err_msg=str(candidate))


def test_a_plan_reads_as_text():
    steps = planned(lambda x: p.reduce_sum(p.exp(x), [1]), sample((4, 8)))
    assert format_plan(steps).splitlines()[:7] == [
        "block(input0):",
        "  kernel(parallel 4, reduction 8):",
        "    %0: float32 = load(input0[0 by 8, 1])",
        "    %1: float32 = exp(%0)",
        "    %2: float32 = reduce_sum(%1)",
        "    %3: float32 = store(%2, shared1[0 by 1, 0])",
        "  last use of input0",
    ]


def freed_early(first, second):
    first.last_uses.append(first.work.places[-1].storage)


def out_of_order(first, second):
    first.work, second.work = second.work, first.work


def shifted(first, second):
    first.work.places[-1] = replace(first.work.places[-1], offset=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(freed_early, "step 1 uses"), (out_of_order, "step 0 uses"), (shifted, "step 0 reaches")],
)
def test_the_checker_finds_a_faulty_plan(fault, message):
    steps = planned(lambda x: p.matmul(p.matmul(x, x), x), sample((8, 8)))
    check_plan(steps)
    fault(*steps.steps[:2])
    with pytest.raises(AssertionError, match=message):
        check_plan(steps)
