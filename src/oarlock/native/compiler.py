"""The stages from a graph of primitives to object code."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from oarlock import progress
from oarlock.graph import Graph
from oarlock.native import jit
from oarlock.native.assembly import Module
from oarlock.native.entry.driver import Driver
from oarlock.native.entry.machine import Failure
from oarlock.native.entry.objects import HostCall
from oarlock.native.planning.lifetimes import plan
from oarlock.native.planning.schedule import schedule
from oarlock.native.target import Target
from oarlock.ops.primitives import Array


@dataclass(frozen=True)
class Compiled:
    """Object code and its metadata. It holds no address: the linker resolves all by name."""

    llvm_ir: str
    objects: list[bytes]
    constants: dict[str, Array]
    failures: list[Failure]  # By status minus one.
    host_calls: list[HostCall]
    arena_bytes: int
    cell_count: int


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    progress.reach(stage)
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start


def compile_native(graph: Graph, target: Target, seconds: dict[str, float]) -> Compiled:
    with timed(seconds, "fuse"):
        steps = plan(schedule(graph, target))
    with timed(seconds, "generate"):
        kernels, entry = Module(target), Module(target)
        driver = Driver(entry, kernels)
        driver.generate(graph, steps)
        # The driver is long and runs each line once a call, so optimising it would not pay.
        texts = [(str(unit), unit is kernels) for unit in (kernels, entry) if unit.functions]
    with timed(seconds, "llvm"):
        objects = [jit.object_code(text, target, optimise) for text, optimise in texts]
    machine = driver.machine
    return Compiled(
        "\n".join(text for text, _ in texts),
        objects,
        {name: storage.origin for storage, name in machine.constants.items()},
        machine.failures,
        driver.objects.host_calls,
        machine.arena.size if machine.uses_arena else 0,
        machine.cells.count,
    )
