"""Sampling between pixels, at coordinates that a tensor holds."""
