"""Plants one fault at a time in the compiler, and prints what the fuzzer makes of it."""

import contextlib
from unittest import mock

from fuzz.engines import prepare
from fuzz.program import CALLS, Given, Program
from fuzz.search import Child, try_program
from oarlock.native.kernels import points
from oarlock.ops import primitives as p
from oarlock.runtime import program as runtime

LINES = (
    "v0 = x0 * x1  # sums",
    "v1 = v0.tanh()  # rounds",
    "v2 = F.softmax(v1 + x1)  # rounds",
)
NOISY_LINES = (
    "v0 = F.gelu(x0)  # rounds",
    "v1 = F.gelu(-x0)  # rounds",
    "v2 = v0 - v1  # sums",
    "v3 = v2 > x0",  # They are equal, but for rounding.
    "v4 = v2 == x0",
)


def program(mode="infer", lines=LINES, outputs=("v2",)):
    given = dict.fromkeys(["x0", "x1", "v0", "v1", "v2"], Given("float32", ((6, 19),) * CALLS))
    return Program(1, "native", mode, given, lines, outputs, calls=(0,))


def changed(owner, name, change):
    """Passes what a function gives through `change`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def with_last_stretch(change):
    original = points.Stretch.span
    return mock.patch.object(points.Stretch, "span", lambda own, at: original(change(own), at))


def without_first_node(graph):
    del graph.body.nodes[:1]
    return graph


FAULTS = {
    "slightly_wrong_function": (program(), changed(p.tanh, "generate", lambda y: y * 1.0001)),
    "slightly_wrong_gradient": (
        program("backward"),
        changed(p.tanh, "pull_back", lambda gradient: gradient * 1.001),
    ),
    "overrun": (program(), with_last_stretch(lambda own: own._replace(filled=own.width))),
    "unwritten_memory": (program(), with_last_stretch(lambda own: own._replace(filled=1))),
    "invalid_pass": (program(), changed(runtime, "carry_layouts", without_first_node)),
    "nothing": (program(lines=NOISY_LINES, outputs=("v2", "v3", "v4")), contextlib.nullcontext()),
}

if __name__ == "__main__":
    prepare()
    for name, (subject, fault) in FAULTS.items():
        with fault:
            print(f"== {name}\n{try_program(Child(), subject)[1]}", flush=True)
