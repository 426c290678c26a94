"""Decides what runs in which kernel and in what order, and what reaches memory."""
