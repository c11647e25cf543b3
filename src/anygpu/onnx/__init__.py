"""Imports ONNX models into graphs."""
