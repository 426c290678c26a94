"""Runs compiled graphs."""

from oarlock.runtime.compiled import Program
from oarlock.runtime.program import Backend, compile_graph

__all__ = ["Backend", "Program", "compile_graph"]
