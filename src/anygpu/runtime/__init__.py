"""Devices, tensors and programs: runs what the compiler plans."""
