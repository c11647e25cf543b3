"""Calls on tensors as graphs, and running them, for eager calls and compiled graphs alike."""
