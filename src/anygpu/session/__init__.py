"""Loads a model and evaluates it, on the GPU where it can and on the CPU where it must."""
