"""Paddle's model files: the programs and weights that they hold, and how they are checked."""
