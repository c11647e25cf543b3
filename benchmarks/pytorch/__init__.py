"""Everyday PyTorch programs, on anygpu's device and on CUDA."""
