"""Generated graphs, run in several ways and compared with the NumPy definitions."""
