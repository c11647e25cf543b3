"""Stable sorting."""
