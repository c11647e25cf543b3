"""Resampling pictures along one axis."""
