"""Test inputs, their expected results, and the comparison with those."""
