"""Writes the Python that runs after the graph: it makes real objects and applies the effects."""
