"""A fuzzer of the code that reads saved models. docs/export.md says how to run it."""
