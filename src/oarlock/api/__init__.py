"""The public functions and classes, and the engine that runs a compiled call."""
