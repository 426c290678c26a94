"""The examples in the docstrings of the installed Paddle."""

import functools
import importlib
import inspect
import re
from typing import NamedTuple

import paddle

NAMESPACES = [
    *("linalg", "fft", "signal", "nn", "nn.functional", "nn.utils", "nn.quant", "vision.ops"),
    *("distribution", "geometric", "audio.functional", "audio.features", "text", "metric"),
    *("compat", "compat.nn", "compat.nn.functional", "sparse", "sparse.nn", "sparse.nn.functional"),
    *("incubate", "incubate.nn", "incubate.nn.functional"),
]

EXCLUSIONS = {
    "downloads": r"pretrained=True|download|datasets|https?://|paddle\.hub",
    "needs another device": r"REQUIRES\(|(?i:cuda|['\"][gxn]pu|[xi]puplace|pin_memory)"
    r"|distributed|DataParallel",
    "is not eager code": r"enable_static|paddle\.static|paddle\.jit|to_static|paddle\.Model\b",
    "needs another package": r"import (torch|triton|cv2)",
}

BEYOND_GRAPHS = {
    "sparse tensors": r"sparse[._]",
    "files and switches": r"paddle\.(save|load|summary)\(|tofile|rng_state|compat\.seed"
    r"|set_(flags|printop)|disable_(compat|signal)",
    "NumPy and DLPack": r"dlpack|\.gradient\(\)|np\.allclose|np\.array\(x\)"
    r"|^(?! *print\().*\.numpy\(\)|^ +print\(.*\.numpy\(\)|metric\.Accuracy",
}
"""What an example may ask for that breaks by design. It still runs, and must agree with eager."""


class Example(NamedTuple):
    name: str
    source: str

    @property
    def subject(self):
        """The last word of the documented name."""
        return self.name.partition("#")[0].rpartition(".")[2]

    @property
    def exclusion(self):
        """Why it must not run, judged from its text alone."""
        return self._first_match(EXCLUSIONS)

    @property
    def beyond_graphs(self):
        return self._first_match(BEYOND_GRAPHS)

    def _first_match(self, patterns):
        return next((why for why in patterns if re.search(patterns[why], self.source, re.M)), None)


def _documented():
    for module in [paddle, *(importlib.import_module(f"paddle.{name}") for name in NAMESPACES)]:
        for name in sorted(module.__all__):
            member = getattr(module, name)
            yield f"{module.__name__}.{name}", member
            if inspect.isclass(member) and member is not paddle.Tensor:
                for attribute in sorted(vars(member)):
                    if not attribute.startswith("_"):
                        yield f"{module.__name__}.{name}.{attribute}", getattr(member, attribute)
    for name in dir(paddle.Tensor):
        if not re.match(r"_[^_]", name):
            yield f"paddle.Tensor.{name}", getattr(paddle.Tensor, name)


def _sources(docstring):
    for block in re.split(r"\.\. code-block::.*", docstring):
        # A line of dots continues code only right after code. Elsewhere it is part of an output.
        if statements := re.findall(r"^ *>>>.*(?:\n *\.\.\.(?: .*)?$)*", block, re.MULTILINE):
            yield re.sub(r"(?m)^ *(>>>|\.\.\.) ?", "", "\n".join(statements))


@functools.cache
def examples():
    """Each text once, under the first name that has it."""
    found = {}
    for name, member in _documented():
        docstring = getattr(member, "__doc__", None)
        for number, source in enumerate(_sources(docstring) if isinstance(docstring, str) else ()):
            found.setdefault(source, Example(name + f"#{number + 1}" * bool(number), source))
    return list(found.values())
