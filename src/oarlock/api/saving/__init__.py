"""`save`, `export_onnx` and `load`. The files themselves are the job of `formats`."""
