"""A seeded run of the fuzzer, and faults planted to show that it can find them.

Guard pages are a setting of the whole process, so each test starts one.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = 50
TESTS = Path(__file__).parent.parent


def python(*arguments):
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, settings = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
    return subprocess.run(command, env=settings, capture_output=True, text=True, timeout=1200)


@pytest.mark.slow
def test_seeded_programs_agree_with_eager_and_are_compiled_whole():
    run = python("-m", "fuzz", "--programs", str(PROGRAMS))
    assert run.returncode == 0, run.stdout + run.stderr
    listed = run.stderr.rpartition("last finding: ")[2]
    counts = {word: int(count) for count, word in re.findall(r"(\d+) ([a-z ]+)", listed)}
    compiled = counts["native"] + counts["frozen"] + counts["paddle"]
    assert counts["whole"] >= 0.8 * (compiled - counts.get("told to break", 0) - counts["caught"])
    assert min(counts[engine] for engine in ("native", "paddle", "frozen", "loaded", "onnx")) >= 2


@pytest.fixture(scope="module")
def replayed():
    run = python("-m", "fuzz.found")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("name", sorted(path.stem for path in TESTS.glob("fuzz/found/[!_]*.py")))
def test_what_was_found_stays_mended(replayed, name):
    outcome = replayed[name]
    assert outcome["fault"] is None
    assert outcome["engine"] in outcome["counts"]
    assert ("whole" in outcome["counts"]) == outcome["is_whole"]


@pytest.fixture(scope="module")
def planted():
    run = python("-m", "fuzz.planted")
    assert run.returncode == 0, run.stderr
    return dict(re.findall(r"^== (\w+)\n(.*?)(?=^== |\Z)", run.stdout, re.S | re.M))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "symptom", "culprit"),
    [
        ("slightly_wrong_function", "differs", "tanh"),
        ("slightly_wrong_gradient", "gradient of", "tanh"),
        ("overrun", "died", ""),
        ("unwritten_memory", "is nan", ""),
        ("invalid_pass", "out of scope", ""),
        ("unchecked_winograd", "differs", "conv2d"),
    ],
)
def test_a_planted_fault_is_found_and_shrunk(planted, fault, symptom, culprit):
    comment, _, script = planted[fault].partition("from fuzz")
    assert symptom in comment
    namespace = {"__name__": fault}
    exec(f"from fuzz{script}", namespace)
    program = namespace["program"]
    assert culprit in program.source()
    assert len(program.lines) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "symptom"), [("lost_error", "result v2"), ("repeated_draw", "generator")]
)
def test_a_planted_fault_under_try_is_found(planted, fault, symptom):
    assert symptom in planted[fault].partition("\n")[0]


@pytest.mark.slow
def test_what_hangs_on_rounding_is_no_finding(planted):
    assert planted["nothing"] == "None\n"
