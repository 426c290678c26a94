"""Compiled code as data: its object files, their cache, and linking them."""
