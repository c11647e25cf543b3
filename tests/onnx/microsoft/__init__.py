"""Nodes that between them use every attribute, input and output in the domain com.microsoft."""

from tests.onnx.microsoft import attention, fused, grouped_attention, quantised

ROWS = [row for family in (fused, attention, grouped_attention, quantised) for row in family.ROWS]
