"""Generates the function of each kind of kernel."""
