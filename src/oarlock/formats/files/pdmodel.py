"""The `.pdmodel` programs of Paddle 1 and 2.

Paddle's core knows how each old op maps to today's, so it translates the program. It aborts on
some bad programs, and therefore does that in a process of its own.
"""

import tempfile
from pathlib import Path
from typing import Any

from oarlock.formats.errors import Malformed
from oarlock.formats.files import pir_json, protobuf
from oarlock.formats.files.program import PaddleProgram, Release, walk
from oarlock.formats.files.reader_process import run_in_subprocess
from oarlock.host.legacy_ops import translate_legacy_program

# The numbers of fields in Paddle's `framework.proto`.
_BLOCKS, _VERSION, _OP_VERSIONS = 1, 4, 5  # Of a program.
_NUMBER = 1  # Of a version.
_PARENT, _VARIABLES, _OPS = 2, 3, 4  # Of a block.
_ATTRIBUTES, _SUB_BLOCK = 4, 12  # Of an op, and of an attribute.
_NAME, _TYPE, _IS_STORED, _IS_PARAMETER, _STOPS_GRADIENT = 1, 2, 3, 5, 6  # Of a variable.
_KIND, _DENSE_TENSOR = 1, 7  # Of a type, and its value for a tensor.


def decode(serialized: bytes) -> tuple[PaddleProgram, dict[str, Any], list[str]]:
    """The program, its JSON, and the names of all the tensors in its weights file."""
    message = protobuf.fields(serialized)
    blocks = [protobuf.fields(block) for block in message[_BLOCKS]]
    if not blocks or not blocks[0][_OPS]:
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


def _release(program: protobuf.Message) -> Release:
    """The release that wrote it. Development builds write 0; only Paddle 2 on lists op versions."""
    numbers = [x for part in program[_VERSION] for x in protobuf.fields(part)[_NUMBER]]
    number = max(protobuf.integers(numbers), default=0)
    if number < 10**6:
        return (2, 6, 2) if program[_OP_VERSIONS] else (1, 8, 5)
    return number // 10**6, number // 1000 % 1000, number % 1000


def _check_tree(blocks: list[protobuf.Message]) -> None:
    """Refuses a cycle of blocks, which Paddle's translator would follow for ever."""
    unowned = set(range(len(blocks)))
    for position, block in enumerate(blocks):
        unowned.discard(position)
        if any(parent >= position for parent in protobuf.integers(block[_PARENT])):
            raise Malformed(f"it is damaged: block {position} comes before its parent")
        attributes = (raw for op in block[_OPS] for raw in protobuf.fields(op)[_ATTRIBUTES])
        for attribute in map(protobuf.fields, attributes):
            for child in protobuf.integers(attribute[_SUB_BLOCK]):
                if child not in unowned:
                    raise Malformed(f"it is damaged: block {child} cannot be in block {position}")
                unowned.remove(child)


def _stored_variables(blocks: list[protobuf.Message]) -> dict[str, bool]:
    """The stored variables by name, and whether each is trainable."""
    stored = {}
    for variable in (protobuf.fields(raw) for block in blocks for raw in block[_VARIABLES]):
        kinds = [protobuf.fields(raw)[_KIND] for raw in variable[_TYPE]]
        if variable[_IS_STORED] == [1] and kinds == [[_DENSE_TENSOR]]:
            is_trainable = variable[_IS_PARAMETER] != [0] and variable[_STOPS_GRADIENT] != [1]
            stored[protobuf.text(variable[_NAME])] = is_trainable
    return stored


def _translated(serialized: bytes, release: Release) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "program.pdmodel"), Path(folder, "program.json")
        source.write_bytes(serialized)
        failure = "Paddle cannot translate it to today's ops"
        dotted = ".".join(map(str, release))
        run_in_subprocess(translate_legacy_program, source, target, dotted, failure=failure)
        return pir_json.parse(target.read_bytes())
