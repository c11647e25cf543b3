"""`anygpu library`: where the provider's library is."""

import os
import sys


def library() -> None:
    """Print the path of the library that registers the provider with ONNX Runtime."""
    from anygpu.ort.loader import library_path

    sys.stdout.buffer.write(os.fsencode(library_path()) + b"\n")
