"""Tries a model on all that a machine has, and merges the reports of many machines."""
