"""Calls of Paddle's public API that must lower to primitives, a module for each family."""

import importlib
import pkgutil

from samples.kit import M, N

__all__ = ["SAMPLES", "M", "N"]

SAMPLES = {
    module.name: importlib.import_module(f"samples.{module.name}").SAMPLES
    for module in pkgutil.iter_modules(__path__)
    if module.name != "kit"
}
