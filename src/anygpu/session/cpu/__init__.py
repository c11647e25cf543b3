"""What runs on ONNX Runtime: single nodes, or whole models on the CPU or an NPU."""
