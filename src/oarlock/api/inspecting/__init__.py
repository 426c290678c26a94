"""What a compiled function shows of its graph, under the names that Paddle uses."""
