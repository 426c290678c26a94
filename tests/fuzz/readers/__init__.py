"""A fuzzer of the code that reads saved models. See docs/internals/testing.md."""
