"""For PyInstaller: `pyinstaller photo_upscaler.spec -- SHADERS`, with the folder of shaders."""

import subprocess
import sys
from pathlib import Path

# The shaders are precompiled, so the compiler can go. This is all that anygpu asks for.
EXCLUDED = ["slangpy"]
# The rest only saves space: OpenSSL, AVIF, fonts for Pillow, and NumPy's tools for developers.
EXCLUDED += ["ssl", "_ssl", "_hashlib", "PIL._avif", "PIL._imagingft"]
EXCLUDED += ["numpy.f2py", "readline", "threadpoolctl", "yaml"]
EXCLUDED += ["jinja2", "tokenizers"]  # which only language models need
# On Linux a bundle's libraries come first, and a newer system's GPU driver fails on older ones.
OF_THE_SYSTEM = ("libstdc++.so", "libgcc_s.so")


def without_symbols(name, source, kind):
    """Only Python's own files: stripping everything would break the libraries in wheels."""
    is_pythons = name.startswith("libpython") or "lib-dynload" in name
    if sys.platform != "linux" or kind == "SYMLINK" or not is_pythons:
        return name, source, kind
    stripped = Path(workpath, Path(name).name)
    subprocess.run(["strip", "--strip-debug", "-o", stripped, source], check=True)
    return name, str(stripped), kind


here, (shaders,) = Path(SPECPATH), sys.argv[1:]
analysis = Analysis(
    [str(here / "main.py")],
    datas=[(str(here.parent / "upscaler.onnx"), "."), (str(Path(shaders).absolute()), "shaders")],
    excludes=EXCLUDED,
)
program = EXE(
    PYZ(analysis.pure),
    analysis.scripts,
    name="photo-upscaler",
    exclude_binaries=True,
    console=False,
    upx=False,
)
binaries = [without_symbols(*x) for x in analysis.binaries if not x[0].startswith(OF_THE_SYSTEM)]
COLLECT(program, binaries, analysis.datas, name="photo-upscaler", upx=False)
