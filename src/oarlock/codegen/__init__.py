"""Turns a plan into machine code, through LLVM."""
