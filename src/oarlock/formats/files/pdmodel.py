"""The `.pdmodel` programs of Paddle 1 and 2.

Paddle's core knows how each old op maps to today's, so it translates the program. It aborts on
some bad programs, and therefore does that in a process of its own.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oarlock.formats.errors import Malformed
from oarlock.formats.files import pir_json
from oarlock.formats.files.program import PaddleProgram, Release, walk
from oarlock.formats.files.reader_process import run_in_subprocess
from oarlock.host.files import LegacyProgram, parsed
from oarlock.host.legacy_ops import translate_legacy_program

_DENSE_TENSOR = 7  # Among the types of variables.


def decode(serialized: bytes) -> tuple[PaddleProgram, dict[str, Any], list[str]]:
    """The program, its JSON, and the names of all the tensors in its weights file."""
    if (message := parsed(LegacyProgram, serialized)) is None:
        raise Malformed("it is cut short or damaged")
    blocks = message.blocks
    if not blocks or not blocks[0].ops:
        raise Malformed("it is not a Paddle program")
    _check_tree(blocks)
    stored = _stored_variables(blocks)
    release = _release(message)
    document = _translated(serialized, release)
    program = pir_json.decode(document)
    program.release = release
    for operation in walk(program.operations):  # The old format has no dependable flags here.
        for var in operation.outputs:
            var.stop_gradient = False
    for name, var in program.weights.items():
        var.stop_gradient = not (stored.get(name) and var.dtype.is_float)
    return program, document, sorted(stored)


def _release(program: Any) -> Release:
    """The release that wrote it. Development builds write 0; only Paddle 2 on lists op versions."""
    number = program.version.version
    if number < 10**6:
        return (2, 6, 2) if program.HasField("op_version_map") else (1, 8, 5)
    return number // 10**6, number // 1000 % 1000, number % 1000


def _check_tree(blocks: Sequence[Any]) -> None:
    """Refuses a cycle of blocks, which Paddle's translator would follow for ever."""
    unowned = set(range(len(blocks)))
    for position, block in enumerate(blocks):
        unowned.discard(position)
        if block.HasField("parent_idx") and block.parent_idx >= position:
            raise Malformed(f"it is damaged: block {position} comes before its parent")
        attributes = (attribute for op in block.ops for attribute in op.attrs)
        for child in (x.block_idx for x in attributes if x.HasField("block_idx")):
            if child not in unowned:
                raise Malformed(f"it is damaged: block {child} cannot be in block {position}")
            unowned.remove(child)


def _stored_variables(blocks: Sequence[Any]) -> dict[str, bool]:
    """The stored variables by name, and whether each is trainable."""
    stored = {}
    for variable in (variable for block in blocks for variable in block.vars):
        if variable.persistable and variable.type.type == _DENSE_TENSOR:
            if not variable.HasField("name") or not isinstance(variable.name, str):
                raise Malformed("it is damaged: a name is missing")
            is_parameter = variable.is_parameter or not variable.HasField("is_parameter")
            stored[variable.name] = is_parameter and not variable.stop_gradient
    return stored


def _translated(serialized: bytes, release: Release) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "program.pdmodel"), Path(folder, "program.json")
        source.write_bytes(serialized)
        failure = "Paddle cannot translate it to today's ops"
        dotted = ".".join(map(str, release))
        run_in_subprocess(translate_legacy_program, source, target, dotted, failure=failure)
        return pir_json.parse(target.read_bytes())
