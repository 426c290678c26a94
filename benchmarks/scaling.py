"""How the first call's CPU time and peak memory grow with a model's depth, by stage.

    python benchmarks/scaling.py [--layers 12,120] [--modes inference,training]

Each row is a fresh process with no disk cache, which has already compiled one layer. A cell has
CPU seconds, and the peak of resident megabytes beyond those before the call. Training adds up the
forward and the backward graph. It reads Linux's /proc.
"""

import argparse
import collections
import os
import subprocess
import sys
import time
from pathlib import Path

from measuring import print_header, print_row
from memory import megabytes

STAGES = ("capture", "differentiate", "lower", "simplify", "fuse", "generate", "llvm", "link")


class Meter:
    """Charges time and memory to the stage that the compiler last announced."""

    def __init__(self):
        self.seconds, self.peaks = collections.Counter(), collections.Counter()
        self.before = megabytes("VmRSS")
        self.start(STAGES[0])

    def start(self, stage):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self.stage, self.started = stage, time.process_time()

    def reach(self, stage):
        self.seconds[self.stage] += time.process_time() - self.started
        self.peaks[self.stage] = max(self.peaks[self.stage], megabytes("VmHWM") - self.before)
        self.start(stage)


def first_call(layers, mode):
    """Builds the model, and gives what compiles and runs it."""
    import paddle
    from paddle import nn

    import oarlock

    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.1, activation="gelu")
    net, x = nn.TransformerEncoder(layer, layers), paddle.randn([2, 32, 64])
    oarlock.to_static(net, full_graph=True)
    if mode == "training":
        return lambda: net(x).mean().backward()
    net.eval()
    return paddle.no_grad()(lambda: net(x))


def measure(layers, mode):
    from oarlock import progress

    first_call(1, mode)()
    call = first_call(layers, mode)
    meter = Meter()
    progress.reach = meter.reach
    call()
    meter.reach(None)
    cells = [(meter.seconds[stage], meter.peaks[stage]) for stage in STAGES]
    cells.append((meter.seconds.total(), max(meter.peaks.values())))
    texts = [f"{seconds:.2f} s, {peak:.0f} MB" if seconds else "" for seconds, peak in cells]
    print_row(mode, layers, *texts)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--layers", default="12,120")
    parser.add_argument("--modes", default="inference,training")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure(int(options.layers), options.modes)
        return
    print_header("mode", "layers", *STAGES, "all")
    for mode in options.modes.split(","):
        for layers in options.layers.split(","):
            child_flags = ["--child", f"--layers={layers}", f"--modes={mode}"]
            command = [sys.executable, "-W", "ignore", __file__, *child_flags]
            subprocess.run(command, check=True, env=os.environ | {"OARLOCK_CACHE_DIR": ""})


if __name__ == "__main__":
    main()
