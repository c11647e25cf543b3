"""Kernels that only calculate, as fast as a device can."""
