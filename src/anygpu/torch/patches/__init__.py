"""Replaces the parts of PyTorch that expect a device to be written in C++."""
