"""The passes that rewrite or annotate a graph, one to a file."""
