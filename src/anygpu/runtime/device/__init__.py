"""Finds, tests and opens devices."""
