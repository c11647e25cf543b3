"""The kernels that PyTorch's dispatcher calls, one operator at a time."""
