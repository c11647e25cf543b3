"""Whole models, checked against ONNX Runtime's CPU provider."""
