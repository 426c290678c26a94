"""Paddle's own examples, compiled. docs/reference/coverage.md describes the sweep."""

import os
import zlib

import pytest
from coverage_page import share_captured, shortfalls
from docstrings import Example, examples
from forked import FAULTS, TRIALS, outcomes

CHUNKS = 24
SAMPLING = 1 if os.environ.get("OARLOCK_FULL_SWEEP", "0") != "0" else 8


def _is_due(example, trial):
    """Every example has its values compared, and a fixed sample has each other trial."""
    return trial == "values" or zlib.crc32(f"{example.name} {trial}".encode()) % SAMPLING == 0


@pytest.mark.slow
@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_examples_agree_with_eager(chunk):
    runnable = [example for example in examples() if not example.exclusion][chunk::CHUNKS]
    jobs = [(x, trial) for x in runnable for trial in TRIALS if _is_due(x, trial)]
    problems, known = [], shortfalls()
    for (example, trial), outcome in outcomes(jobs):
        verdict = outcome["verdict"]
        is_excused = example.name in known[trial] or (
            trial != "values" and (verdict == "no reference" or example.name in known["values"])
        )
        if verdict in FAULTS or (verdict != "whole" and not is_excused):
            problems.append(f"{example.name}, {trial}: {verdict}\n{outcome['detail']}")
    assert not problems, "\n\n".join(problems)


def test_nearly_all_examples_are_captured_whole():
    """The chunks show that every example is whole unless it is listed."""
    whole, count = share_captured(shortfalls()["values"])
    assert count > 800
    assert whole / count >= 0.97


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("x = paddle.rand([3])\ny = x + 1", "whole"),
        ("x = paddle.rand([3])\ny = x.numpy()", "breaks: tensor-to-python"),
        ("import time\nx = paddle.rand([3])\ny = x.astype('int64') + time.time_ns()", "wrong"),
        ("import os\nos.abort()", "no reference"),
        ("import sys\nsys.audit('socket.connect')", "no reference"),
        (
            "import os\nx = paddle.rand([3])\n"
            "def f(x):\n paddle.runs = getattr(paddle, 'runs', 0) + 1\n"
            " return os.abort() if paddle.runs > 4 else x\ny = f(x)",
            "dead",
        ),
    ],
)
def test_the_sweep_notices(source, verdict):
    ((_, outcome),) = outcomes([(Example("paddle.nothing", source), "values")])
    assert outcome["verdict"] == verdict, outcome["detail"]
