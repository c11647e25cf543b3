"""anygpu as an execution provider of ONNX Runtime."""

from anygpu.ort.factory import register
from anygpu.ort.interception import intercept
from anygpu.ort.loader import library_path

__all__ = ["intercept", "library_path", "register"]
