"""anygpu as an execution provider of ONNX Runtime."""

from anygpu.ort.factory import register
from anygpu.ort.interception import intercept

__all__ = ["intercept", "register"]
