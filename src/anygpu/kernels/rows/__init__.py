"""Softmax and normalisation: each reduces a row, then maps it."""
