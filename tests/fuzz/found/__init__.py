"""What the fuzzer has printed, one fault a file. One that may break sets `is_whole = False`."""
