"""The kernels' sources, and the modules that are imported by name."""

from importlib.util import find_spec

from PyInstaller.utils.hooks import collect_data_files

import anygpu

# Precompiled shaders need these too: each is found by its source.
datas = collect_data_files("anygpu", includes=["**/*.slang", "**/*.css"])

hiddenimports = [f"anygpu.{name}" for name in sorted({"ops", *anygpu._MODULES.values()})]
if find_spec("onnxruntime"):  # without it, some nodes would have no CPU to fall back on
    hiddenimports.append("onnxruntime")
