"""A differential fuzzer. `PYTHONPATH=tests python -m fuzz --help` says how to run it."""
