"""The words of this process's memory, for the fields that Paddle does not show to Python."""

import ctypes

WORD = 8

word_at = ctypes.c_uint64.from_address
"""The word at an address. Its `value` reads and writes it."""
