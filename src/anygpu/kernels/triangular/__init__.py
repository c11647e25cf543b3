"""Triangular systems of equations."""
