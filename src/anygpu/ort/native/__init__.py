"""Writes and loads the small shared library through which ONNX Runtime reaches Python."""
