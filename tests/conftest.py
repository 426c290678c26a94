import functools
import gc
import os
from pathlib import Path
from unittest import mock

import pytest

pytest.register_assert_rewrite("harness")

# A fault of the compiler must fail a test, rather than be worked round by running eagerly.
os.environ.setdefault("OARLOCK_CHECKED", "1")
os.environ["OARLOCK_CACHE_DIR"] = ""  # Tests leave nothing in the user's cache.
# Without bytecode, each Python that a test starts would take twice as long to import oarlock.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

UNOPTIMISED = ("api", "capture", "formats", "training")
"""The folders whose subject is not code generation."""


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="let LLVM optimise in every test")


def pytest_collection_finish():
    """Pays once, before any fork, for what the first compilations set up."""
    import paddle

    import oarlock

    oarlock.to_static(paddle.nn.Linear(2, 2))(paddle.ones([2, 2])).sum().backward()
    gc.freeze()  # Or each full collection would walk all of Paddle, and copy it in a fork.


@pytest.fixture(autouse=True)
def same_weights_in_every_run():
    """Otherwise a tolerance would fail now and then, on a sum that happens to cancel."""
    import paddle

    paddle.seed(0)


@functools.lru_cache(maxsize=256)
def _emit_unoptimised(emit, text, target):
    return emit(text, target, False)


@pytest.fixture(autouse=True)
def quick_llvm(request):
    from oarlock.artifact import jit

    folder, emit = request.path.relative_to(Path(__file__).parent).parts[0], jit._emit
    is_optimised = request.config.option.optimised or request.node.get_closest_marker("optimised")
    if is_optimised or folder not in UNOPTIMISED:
        yield
        return
    with mock.patch.object(jit, "_emit", lambda text, to, _: _emit_unoptimised(emit, text, to)):
        yield
