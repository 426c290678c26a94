"""The only place that touches private names of Paddle, and offsets of Paddle or CPython."""
