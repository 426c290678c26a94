"""What is left of functions that are compiled, run and dropped.

    python benchmarks/dropping.py [--cycles 1000]

Each cycle compiles a function of its own, with other constants and sizes, and every second one goes
backward too. A row has what the process holds after so many, with no disk cache. The first
`--warm` cycles come before the first row. It reads Linux's /proc.
"""

import argparse
import gc
import os
from pathlib import Path

import paddle
from measuring import print_header, print_row
from memory import megabytes

import oarlock

SOURCE = """
def function(x, weight):
    y = paddle.tanh(x @ weight + {index})
    if y.sum() > {index}:
        y = y * 2
    return y.mean()
"""


def cycle(index):
    scope = {"paddle": paddle}
    exec(SOURCE.format(index=index), scope)
    x, weight = paddle.ones([2 + index % 40, 8]), paddle.ones([8, 2 + index // 40])
    weight.stop_gradient = index % 2 == 0
    loss = oarlock.to_static(scope["function"], full_graph=True)(x, weight)
    if not weight.stop_gradient:
        loss.backward()


def show(count):
    while gc.collect():
        pass
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    code = [
        fields[0].split("-") for fields in maps if "x" in fields[1] and len(fields) == 5
    ]  # Of no file.
    code_bytes = sum(int(end, 16) - int(start, 16) for start, end in code)
    cells = count, f"{megabytes('RssAnon'):.1f}", len(maps), code_bytes // 1024
    print_row(*cells, len(gc.get_objects()))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--warm", type=int, default=20)
    options = parser.parse_args()
    os.environ["OARLOCK_CACHE_DIR"] = ""
    print_header("cycles", "resident MB", "mappings", "native code, KB", "objects")
    for index in range(options.warm + options.cycles):
        cycle(index)
        count = index + 1 - options.warm
        if count >= 0 and count % max(options.cycles // 4, 1) == 0:
            show(count)


if __name__ == "__main__":
    main()
