"""Matrix products and convolutions, on one skeleton."""
