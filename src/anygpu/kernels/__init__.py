"""GPU kernels: a folder a family, each `.slang` beside the `.py` that chooses and launches it."""
