"""Turns a graph into a plan of dispatches: `optimise` once, then `lower` for a range of sizes."""
