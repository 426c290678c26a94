"""Plants one fault at a time in the compiler, and prints what the fuzzer makes of it."""

import contextlib
from unittest import mock

from fuzz.data import FINE, STRAY
from fuzz.engines import prepare
from fuzz.program import CALLS, Given, Program
from fuzz.search import Examiner, try_program
from oarlock.codegen.cpu import body, expand
from oarlock.codegen.cpu.expand import winograd
from oarlock.ops import primitives as p
from oarlock.runtime import program as runtime
from oarlock.transforms import dead_code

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
TRIED_LINES = (
    "v2 = x0",
    "try:",
    "    v1 = F.dropout(x0)",
    "    paddle.gather(x0, x1)",
    "except Exception:",
    "    v2 = -x0",
)
INDICES = Given("int64", ((3,),) * CALLS, below=6, pattern=STRAY)


def program(mode="infer", lines=LINES, outputs=("v2",), **others):
    given = dict.fromkeys(["x0", "x1", "v0", "v1", "v2"], Given("float32", ((6, 19),) * CALLS))
    return Program(3, "native", mode, given | others, lines, outputs, calls=(0,))


def convolving(pattern):
    image = Given("float32", ((1, 8, 8, 8),) * CALLS, pattern=pattern)
    filters = Given("float32", ((8, 8, 3, 3),) * CALLS, pattern=FINE)
    return program(
        lines=("v9 = F.conv2d(x0, w1, padding=1)  # terms",), outputs=("v9",), x0=image, w1=filters
    )


def changed(owner, name, change):
    """Passes what a function gives through `change`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def with_last_stretch(change):
    original = body.LoopSegment.span
    return mock.patch.object(
        body.LoopSegment, "span", lambda segment, at: original(change(segment), at)
    )


def without_first_node(graph):
    del graph.body.nodes[:1]
    return graph


FAULTS = {
    "slightly_wrong_function": (program(), changed(p.tanh, "generate", lambda y: y * 1.0001)),
    "slightly_wrong_gradient": (
        program("backward"),
        changed(p.tanh, "pull_back", lambda gradient: gradient * 1.001),
    ),
    "overrun": (
        program(),
        with_last_stretch(lambda segment: segment._replace(filled=segment.width)),
    ),
    "unwritten_memory": (program(), with_last_stretch(lambda segment: segment._replace(filled=1))),
    "invalid_pass": (program(), changed(expand, "propagate_layouts", without_first_node)),
    "unchecked_winograd": (convolving("fill"), changed(winograd, "_is_even", lambda y: y | ~y)),
    "lost_error": (
        program(lines=TRIED_LINES, x1=INDICES),
        changed(dead_code, "can_raise", lambda _: False),
    ),
    "repeated_draw": (
        program(lines=TRIED_LINES, x1=INDICES),
        mock.patch.object(runtime, "rewinding_on_failure", lambda run: run),
    ),
    "nothing": (program(lines=NOISY_LINES, outputs=("v2", "v3", "v4")), contextlib.nullcontext()),
}

if __name__ == "__main__":
    prepare()
    for name, (subject, fault) in FAULTS.items():
        with fault:
            print(f"== {name}\n{try_program(Examiner(), subject)[1]}", flush=True)
