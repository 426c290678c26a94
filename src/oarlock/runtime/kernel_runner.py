"""Runs one kernel alone on NumPy arrays, with no program around it."""

import ctypes
from collections.abc import Mapping

import numpy as np

from oarlock.artifact import jit
from oarlock.codegen.cpu.frame import Schedule
from oarlock.codegen.cpu.schedules import emit
from oarlock.graph import sizes
from oarlock.llvm.builder import Module
from oarlock.ops.primitives import Array
from oarlock.schedule.kernel import Launch
from oarlock.schedule.target import Target
from oarlock.schedule.views import Buffer, BufferKind, View


def run_launch(
    launch: Launch,
    schedule: Schedule,
    target: Target,
    arrays: Mapping[Buffer, Array],
    parts: int = 1,
) -> None:
    """Compiles and runs a kernel, which reads and writes the dense `arrays` of its buffers.

    Symbols take their hints. The `parts` that threads would share run one after another.
    """

    def address(view: View) -> int:
        storage, offset = view.storage, sizes.hint(view.offset)
        if not storage.is_in_memory:
            return offset
        array = storage.origin if storage.kind is BufferKind.CONSTANT else arrays[storage]
        return int(array.ctypes.data + offset * array.itemsize)

    routine = emit(module := Module(target), launch.kernel, schedule)
    library = jit.link([jit.object_code(str(module), target, True)], {}, [routine.name])
    points = sizes.hint(sizes.product(launch.folded))
    scratch = [np.empty(count * points, dtype.value) for dtype, count in routine.scratch]
    words = [*map(address, launch.places), *map(sizes.hint, launch.parameters)]
    words += [array.ctypes.data for array in scratch]
    parts = parts if routine.task else 1
    for part in range(parts):
        arguments = [*words, part, parts] if routine.is_parallel else words
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
        if status := signature(library[routine.name])(*arguments):
            raise ValueError(routine.failures[status - 1][1])
