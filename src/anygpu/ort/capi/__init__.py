"""Bindings to ONNX Runtime's C API: its functions, callbacks, tensors and graphs."""
