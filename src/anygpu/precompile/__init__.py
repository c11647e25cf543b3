"""Finds and compiles the shaders that models need, on any device and at any size."""
