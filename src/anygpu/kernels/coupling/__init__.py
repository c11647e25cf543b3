"""Probabilities of classes from those of their pairs."""
