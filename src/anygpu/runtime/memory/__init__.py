"""Buffers, tensors and pools of device memory."""
