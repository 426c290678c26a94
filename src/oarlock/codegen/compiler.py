"""The stages from a graph of primitives to object code."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from oarlock import progress
from oarlock.artifact import jit
from oarlock.codegen.host.frame_state import FailureSite
from oarlock.codegen.host.objects import HostCallSite
from oarlock.codegen.host.program import HostCodegen
from oarlock.codegen.llvm.builder import Module
from oarlock.graph import Graph
from oarlock.ops.primitives import Array
from oarlock.schedule.plan import plan
from oarlock.schedule.scheduler import schedule
from oarlock.schedule.target import Target


@dataclass(frozen=True)
class Artifact:
    """Object code and its metadata. It holds no address: the linker resolves all by name."""

    llvm_ir: str
    objects: list[bytes]
    constants: dict[str, Array]
    failures: list[FailureSite]  # By status minus one.
    host_calls: list[HostCallSite]
    arena_bytes: int
    cell_count: int


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    progress.reach(stage)
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start


def compile_native(graph: Graph, target: Target, seconds: dict[str, float]) -> Artifact:
    with timed(seconds, "fuse"):
        steps = plan(schedule(graph, target))
    with timed(seconds, "generate"):
        kernels, entry = Module(target), Module(target)
        driver = HostCodegen(entry, kernels)
        driver.generate(graph, steps)
        # The driver is long and runs each line once a call, so optimising it would not pay.
        texts = [(str(unit), unit is kernels) for unit in (kernels, entry) if unit.functions]
    with timed(seconds, "llvm"):
        objects = [jit.object_code(text, target, optimise) for text, optimise in texts]
    machine = driver.machine
    return Artifact(
        "\n".join(text for text, _ in texts),
        objects,
        {name: storage.origin for storage, name in machine.constants.items()},
        machine.failures,
        driver.objects.host_calls,
        machine.arena.size if machine.uses_arena else 0,
        machine.cells.count,
    )
