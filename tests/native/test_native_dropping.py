"""A program that is dropped gives back its code and its workspace."""

import gc

import paddle
from graphs import compiled, p, sample, trace

from oarlock.runtime.loading import load


def resident_megabytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) / 256


def test_memory_is_flat_over_1000_programs():
    x = paddle.to_tensor(sample((64, 64)))
    code = compiled(trace(lambda x: p.matmul(p.exp(x), x), x))

    def cycles(count):
        for _ in range(count):
            cycle = [load(code)]
            cycle[0](x)
            cycle.append(cycle)  # So that the collector frees it, in an order of its own.
            del cycle
            gc.collect(0)
        gc.collect()
        return resident_megabytes()

    before = cycles(200)
    assert cycles(1000) - before < 4  # The empty libraries of one linker would be 10 MB.
