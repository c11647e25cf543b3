"""Nodes that between them use every attribute, input and output in the domain com.microsoft."""

from tests.onnx.microsoft import attention, fused, grouped_attention, language, quantised

FAMILIES = fused, attention, grouped_attention, quantised, language
ROWS = [row for family in FAMILIES for row in family.ROWS]
