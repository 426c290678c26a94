"""Reverse-mode differentiation of graphs."""

from oarlock.transforms.differentiate.activity import NotDifferentiable
from oarlock.transforms.differentiate.backward import Derivative, Stage
from oarlock.transforms.differentiate.nested import without_autograd
from oarlock.transforms.differentiate.stages import taped_results

__all__ = [
    "Derivative",
    "NotDifferentiable",
    "Stage",
    "taped_results",
    "without_autograd",
]
