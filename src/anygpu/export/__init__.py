"""Prints a model's module as C, which runs on the fixed runtime in `c/`."""
