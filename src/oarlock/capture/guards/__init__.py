"""Guards: the tests that decide whether a trace holds for another call."""
