"""The CPU's passes over a lowered graph: every choice of form that a cost model makes.

The form of a convolution is chosen before differentiation, so that both passes keep channels last
and share the transformed filters. Winograd's form is written out after it.
"""

from functools import partial

from oarlock.codegen.cpu.expand.attention import tile_attention
from oarlock.codegen.cpu.expand.convolution import expand_convolutions
from oarlock.codegen.cpu.expand.layouts import propagate_layouts
from oarlock.codegen.cpu.expand.winograd import expand_winograd
from oarlock.graph import Graph
from oarlock.schedule.target import Target
from oarlock.transforms.rewriting import run_passes

__all__ = ["expand", "expand_for_autodiff", "tile_attention"]


def expand_for_autodiff(graph: Graph, target: Target) -> Graph:
    """The graph in ops that have gradient rules."""
    return propagate_layouts(expand_convolutions(graph, target))


def expand(graph: Graph, target: Target) -> Graph:
    """The graph in ops that the scheduler takes. `tile_attention` follows the simplifier."""
    convolutions = partial(expand_convolutions, target=target)
    winograd = partial(expand_winograd, target=target)
    return run_passes(graph, convolutions, winograd, propagate_layouts)
