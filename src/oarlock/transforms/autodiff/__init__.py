"""Reverse-mode differentiation of graphs."""

from oarlock.transforms.autodiff.activity import NotDifferentiable
from oarlock.transforms.autodiff.backward import Derivative, Stage
from oarlock.transforms.autodiff.nested import without_autograd
from oarlock.transforms.autodiff.stages import taped_results

__all__ = ["Derivative", "NotDifferentiable", "Stage", "taped_results", "without_autograd"]
