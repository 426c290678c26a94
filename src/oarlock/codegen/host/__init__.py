"""Generates a program's entry point, which calls its kernels."""
