"""Pictures in and out: what they are, what a model wants of them, and the graphs in between."""
