"""Measures the peak of one core, and the share of it that compiled matrix products reach.

    python benchmarks/peak.py

The peak is a loop of independent fused multiply-adds on registers. Each time is the least of many.
"""

import ctypes

import paddle
from measuring import least_seconds, print_header, print_row

import oarlock
from oarlock.artifact import jit
from oarlock.codegen.cpu.target import chosen_target
from oarlock.graph import DType
from oarlock.llvm.builder import Module
from oarlock.llvm.vectors import Pointer, Span

CHAINS, TRIPS = 12, 10**6

# Batch, rows, depth, columns, and which operands are transposed.
PRODUCTS = {
    "one row": (1, 1, 256, 256, ""),
    "one row, 64 MB of weights": (1, 1, 4096, 4096, ""),
    "small": (1, 64, 64, 64, ""),
    "tall": (1, 100_000, 64, 64, ""),
    "batched": (64, 128, 64, 128, ""),
    "left transposed": (1, 1024, 512, 256, "left"),
    "right transposed": (1, 512, 256, 1024, "right"),
    "large": (1, 2048, 2048, 2048, ""),
}


def flops_of(run, operations):
    run()
    return operations / least_seconds(run, 0.5, 3)


def spinner():
    """A function that only multiplies and adds, without the GIL, and its operations."""
    module = Module(target := chosen_target())
    function, width = module.function("spin", ["ptr"]), target.width(DType.FLOAT32)
    memory, span = Pointer(function, DType.FLOAT32, function.parameters[0]), Span(width, width)
    factor, *sums = [(memory + i * width).load(span) for i in range(CHAINS + 1)]
    sums = function.for_carried(
        0, TRIPS, 1, sums, lambda _, partial_sums: [factor.fma(factor, x) for x in partial_sums]
    )
    memory.store(sum(sums[1:], sums[0]), span)
    function.ret()
    library = jit.link([jit.object_code(str(module), target, optimise=True)], {}, ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
    zeros = (ctypes.c_float * (width * (CHAINS + 1)))()
    return lambda code=library: spin(zeros), 2 * width * CHAINS * TRIPS


def product_flops(batch, rows, depth, columns, turned):
    flags = turned == "left", turned == "right"
    a = paddle.randn([batch, depth, rows] if flags[0] else [batch, rows, depth])
    b = paddle.randn([batch, columns, depth] if flags[1] else [batch, depth, columns])
    compiled = oarlock.to_static(lambda a, b: paddle.matmul(a, b, *flags), full_graph=True)
    return flops_of(lambda: compiled(a, b), 2 * batch * rows * depth * columns)


def main():
    peak = flops_of(*spinner())
    print(f"The peak is {peak / 1e9:.0f} GFLOP/s.\n")
    print_header("Product", "Sizes", "GFLOP/s", "Of the peak")
    for name, (*shape, turned) in PRODUCTS.items():
        flops, text = product_flops(*shape, turned), " x ".join(map(str, shape[shape[0] == 1 :]))
        print_row(name, text, f"{flops / 1e9:.0f}", f"{flops / peak:.0%}")


if __name__ == "__main__":
    main()
