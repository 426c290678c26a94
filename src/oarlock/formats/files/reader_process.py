"""Runs one of Paddle's own readers in another process, since they abort on some bad files."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from oarlock.formats.errors import Malformed

_MOST_SECONDS = 600
_REFUSAL = "NotImplementedError: "


def run_in_subprocess(function: Callable[..., None], *arguments: Path | str, failure: str) -> None:
    """Calls a module's function with the arguments as text. Raises Malformed if it fails."""
    code = (
        f"import sys; from {function.__module__} import {function.__name__} as f; f(*sys.argv[1:])"
    )
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-W", "ignore", "-c", code, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            timeout=_MOST_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Malformed(f"{failure} in {_MOST_SECONDS} s") from None
    if done.returncode != 0:
        causes = re.findall(r"^\w*Error: .*", done.stderr.decode(errors="replace"), re.M)
        if causes and causes[-1].startswith(_REFUSAL):
            raise Malformed(causes[-1].removeprefix(_REFUSAL))
        raise Malformed(f"{failure} ({causes[-1] if causes else f'exit status {done.returncode}'})")
