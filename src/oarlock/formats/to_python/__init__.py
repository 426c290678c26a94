"""From a Paddle program to a Python function, which is how a loaded model runs."""
