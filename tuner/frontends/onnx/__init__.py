"""ONNX models, as calls of `ops`."""
