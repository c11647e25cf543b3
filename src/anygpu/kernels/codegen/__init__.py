"""Generates the loaders, element-wise bodies and epilogues that kernels call."""
