"""Searches the kernels for the sizes, types and layouts at which they are far from their best."""
