"""PyTorch's own OpInfo suite, run on the device and compared with the CPU."""
