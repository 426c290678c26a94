"""The memory that training takes, eagerly and compiled, one process for each.

    python benchmarks/memory.py [--only train_encoder] [--steps 20]

A row has resident megabytes beyond those of the model: the peak, compiling included, and what is
held after a tenth of the steps and after all. The code that libraries page in is a column of its
own, since processes share it. It reads Linux's /proc.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from measuring import print_header, print_row


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, engine, steps):
    from workloads import WORKLOADS

    import oarlock

    net, arguments = WORKLOADS[name]()
    parameters, before, held = net.parameters(), megabytes("RssAnon"), []
    code_before = megabytes("RssFile")
    run = oarlock.to_static(net) if engine == "oarlock" else net
    for step in range(1, steps + 1):
        run(*arguments).backward()
        for parameter in parameters:
            parameter.clear_gradient(False)
        if step in (max(steps // 10, 1), steps):
            held.append(megabytes("RssAnon"))
    code = megabytes("RssFile")
    cells = [f"{size - before:.1f}" for size in (megabytes("VmHWM") - code, held[0], held[-1])]
    cells.append(f"{code - code_before:.1f}")
    print_row(name, engine, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="train_encoder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--engines", default="eager,oarlock")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure(options.only, options.engines, options.steps)
        return
    print_header("workload", "engine", "peak", "early", "last", "code")
    for name in options.only.split(","):
        for engine in options.engines.split(","):
            child_flags = [
                "--child",
                f"--only={name}",
                f"--engines={engine}",
                f"--steps={options.steps}",
            ]
            subprocess.run([sys.executable, "-W", "ignore", __file__, *child_flags], check=True)


if __name__ == "__main__":
    main()
