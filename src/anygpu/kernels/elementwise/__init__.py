"""Fused element-wise operations and copies."""
