"""`oarlock run`."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from oarlock._versions import ENVIRONMENT

_STARTUP = str(Path(__file__).with_name("startup"))


def run(arguments: Sequence[str]) -> int:
    """Becomes `python ARGUMENTS`, so argv, paths, signals and the exit status are Python's own."""
    path = os.pathsep.join(filter(None, [_STARTUP, ENVIRONMENT.get("PYTHONPATH")]))
    command, environment = [sys.executable, *arguments], {**ENVIRONMENT, "PYTHONPATH": path}
    if os.name == "nt":  # There, `exec` returns to the shell at once.
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
