"""What the writers of Paddle's programs and of ONNX share."""
