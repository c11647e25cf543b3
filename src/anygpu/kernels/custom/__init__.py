"""The user's own kernels: as nodes of a graph, and as meta-commands."""
