"""The `.pdmodel` programs of Paddle 1 and 2.

Paddle's core knows how each old op maps to today's, so it translates the program. It aborts on
some bad programs, and therefore does that in a process of its own.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from oarlock.formats.errors import Malformed
from oarlock.formats.files import pir_json, protobuf
from oarlock.formats.files.program import Program, walk

_DENSE_TENSOR = 7
_MOST_SECONDS = 600
_TRANSLATOR = (
    "import sys; from oarlock.host.weights import translate_legacy_program as translate;"
    " translate(sys.stdin.buffer.read(), sys.argv[1])"
)


def decode(serialized: bytes) -> tuple[Program, dict[str, Any], list[str]]:
    """The program, its JSON, and the names of all the tensors in its weights file."""
    stored = _stored_variables(serialized)
    document = _translated(serialized)
    program = pir_json.decode(document)
    for operation in walk(program.operations):  # The old format has no dependable flags here.
        for var in operation.outputs:
            var.stop_gradient = False
    for name, var in program.weights.items():
        var.stop_gradient = not (stored.get(name) and var.dtype.is_float)
    return program, document, sorted(stored)


def _stored_variables(serialized: bytes) -> dict[str, bool]:
    """Whether each is trainable. The numbers are those of Paddle's `framework.proto`."""
    blocks = [protobuf.fields(block) for block in protobuf.fields(serialized)[1]]
    if not blocks or not blocks[0][4]:
        raise Malformed("it is not a Paddle program")
    stored = {}
    for variable in (protobuf.fields(own) for block in blocks for own in block[3]):
        kinds = [protobuf.fields(own)[1] for own in variable[2]]
        if variable[3] == [1] and kinds == [[_DENSE_TENSOR]]:
            stored[protobuf.text(variable[1])] = variable[5] != [0] and variable[6] != [1]
    return stored


def _translated(serialized: bytes) -> dict[str, Any]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "program.json")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-W", "ignore", "-c", _TRANSLATOR, str(target)],
                input=serialized,
                capture_output=True,
                env=environment,
                timeout=_MOST_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Malformed(f"Paddle did not translate it in {_MOST_SECONDS} s") from None
        if done.returncode != 0:
            causes = re.findall(r"^\w*Error: .*", done.stderr.decode(errors="replace"), re.M)
            cause = causes[-1][:300] if causes else f"exit status {done.returncode}"
            raise Malformed(f"Paddle cannot translate it to today's ops ({cause})")
        return json.loads(target.read_bytes())
