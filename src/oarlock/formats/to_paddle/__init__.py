"""From a graph to a Paddle program."""
