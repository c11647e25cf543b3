"""Language models: their folders, their caches, and the sampling of their tokens."""
