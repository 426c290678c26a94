"""A seeded run of the fuzzer, and faults planted to show that it can find them.

It forks, which is safe only in a process that has started no threads, so each test starts one.
"""

import re

import pytest

from fuzz.test_fuzzer import python

pytestmark = pytest.mark.slow
CASES = 400


def test_seeded_damage_is_refused_or_survived():
    models = ["per_method", "separate", "paddle_2.6_old_ops", "list_that_is_copied", "pooling"]
    run = python("-m", "fuzz.readers", "--cases", str(CASES), "--models", *models)
    assert run.returncode == 0, run.stdout + run.stderr
    listed = run.stderr.rpartition("cases: ")[2]
    counts = {word: int(count) for count, word in re.findall(r"(\d+) ([a-z ]+)", listed)}
    assert sum(counts.values()) == CASES
    assert min(counts["refused"], counts["ran"]) > CASES / 10
    assert counts["compiled"] > 0


@pytest.fixture(scope="module")
def planted():
    run = python("-m", "fuzz.readers.planted")
    assert run.returncode == 0, run.stderr
    return dict(line.split(" ", 1) for line in run.stdout.splitlines())


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("unexplained_error", "Error in "),
        ("size_on_trust", "large allocation"),
        ("endless_search", "load: stuck"),
        ("attribute_on_trust", "call: died of SIG"),
    ],
)
def test_a_planted_fault_is_found(planted, fault, symptom):
    assert symptom in planted[fault]
