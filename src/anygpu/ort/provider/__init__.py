"""The execution provider: which nodes it takes, its memory, and its runs."""
