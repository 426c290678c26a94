"""Generates the Python that runs after the graph, to reconstruct objects and apply effects."""
