"""The intermediate representation: types, symbolic sizes, blocks, printer and checker."""

from oarlock.graph.builder import Builder, current_builder
from oarlock.graph.checker import check_graph, is_checked
from oarlock.graph.ir import Block, Graph, GraphFailure, Input, Location, Node, Op, Value
from oarlock.graph.printer import format_graph
from oarlock.graph.sizes import Condition, Polynomial, Shape, Size, Symbol
from oarlock.graph.types import MOST_AXES, DType, ListType, TensorType, Type

__all__ = [
    "MOST_AXES",
    "Block",
    "Builder",
    "Condition",
    "DType",
    "Graph",
    "GraphFailure",
    "Input",
    "ListType",
    "Location",
    "Node",
    "Op",
    "Polynomial",
    "Shape",
    "Size",
    "Symbol",
    "TensorType",
    "Type",
    "Value",
    "check_graph",
    "current_builder",
    "format_graph",
    "is_checked",
]
