"""Reductions, which also serve pooling and depthwise convolution."""
