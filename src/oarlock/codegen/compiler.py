"""The stages from a graph of primitives to object code."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from oarlock import progress
from oarlock.artifact import jit
from oarlock.artifact.format import Artifact, DeclaredTensor
from oarlock.codegen.cpu.blocking import ConstantPacker
from oarlock.codegen.host.program import HostCodegen
from oarlock.graph import Graph, Shape, is_checked
from oarlock.llvm.builder import Module
from oarlock.schedule.checker import check_plan
from oarlock.schedule.plan import plan
from oarlock.schedule.scheduler import schedule
from oarlock.schedule.target import Target


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    progress.reach(stage)
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start


def compile_native(graph: Graph, target: Target, seconds: dict[str, float]) -> Artifact:
    with timed(seconds, "fuse"):
        steps = plan(schedule(graph, target, ConstantPacker(target).pack))
        if is_checked():
            check_plan(steps)
    with timed(seconds, "generate"):
        kernels, entry = Module(target), Module(target)
        driver = HostCodegen(entry, kernels)
        driver.generate(graph, steps)
        # The driver is long and runs each line once a call, so optimising it would not pay.
        texts = [(str(unit), unit is kernels) for unit in (kernels, entry) if unit.functions]
    with timed(seconds, "llvm"):
        objects = [jit.object_code(text, target, optimise) for text, optimise in texts]
    machine = driver.machine
    inputs = [
        DeclaredTensor(x.dtype, _text(x.shape), _text(how.strides or ()) or None, how.is_number)
        for x, how in zip(graph.body.params, graph.inputs, strict=True)
    ]
    return Artifact(
        "\n".join(text for text, _ in texts),
        objects,
        [storage.origin for storage in machine.constants],
        inputs,
        [DeclaredTensor(x.dtype, _text(x.shape)) for x in graph.body.results],
        machine.failures,
        machine.host_calls,
    )


def _text(shape: Shape) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in shape]
