import os

import paddle
import pytest

pytest.register_assert_rewrite("twins")

# A fault of the compiler must fail a test, rather than be worked round by running eagerly.
os.environ.setdefault("OARLOCK_CHECKED", "1")
os.environ.setdefault("OARLOCK_CACHE_DIR", "")  # Tests leave nothing in the user's cache.


@pytest.fixture(autouse=True)
def same_weights_in_every_run():
    """Otherwise a tolerance would fail now and then, on a sum that happens to cancel."""
    paddle.seed(0)
