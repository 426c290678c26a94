"""The examples."""

import importlib
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["train_classifier", "train_poisson"])
def test_an_example_follows_eagers_loss_curve(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module(name)
    eager, compiled = example.compare(example.train, 40, "score")
    np.testing.assert_allclose(compiled, eager, rtol=1e-3)
    assert compiled[-1] < 0.8 * compiled[0]
