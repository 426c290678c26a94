"""`oarlock run`. Each process imports Paddle twice, so each test asks many things."""

import json
import os
import subprocess
import sys

import pytest

from oarlock.cli.main import main

FACTS = """
import json, os, subprocess, sys
print(json.dumps([sys.argv, sys.path, __name__, __file__, "paddle" in sys.modules, sys.site_ran]))
"""
FAMILY = """
if "--family" in sys.argv:
    from paddle.jit import to_static
    print(to_static.__module__, flush=True)
    child = "import oarlock, paddle; print(paddle.jit.save.__module__)"
    subprocess.run([sys.executable, "-u", "-c", child], cwd="/", check=True)
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("arguments", "switched"),
    [
        (["tools/job.py", "--family", "-h", "--", "a b"], 2),
        (["-m", "tools.job", "-m", "--version"], 0),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, arguments, switched):
    for name, text in {
        "tools/job.py": FACTS + FAMILY,
        "site/sitecustomize.py": "import sys; sys.site_ran = True",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    path = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": os.pathsep.join(path)}}

    def facts(*command):
        done = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, **options)
        first, *rest = done.stdout.decode().splitlines()
        return done.returncode, json.loads(first), [line.split(".")[0] for line in rest]

    status, ours, modules = facts("-m", "oarlock", "run", *arguments)
    (tmp_path / "tools/job.py").write_text(FACTS)
    assert (status, ours, modules) == (7, facts(*arguments)[1], ["oarlock"] * switched)


@pytest.mark.parametrize("arguments", [[], ["-I", "job.py"]])
def test_a_wrong_command_line_is_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("oarlock: error:")
