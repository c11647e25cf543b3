"""The provider's library, and the modules that it and `intercept` import by name."""

import contextlib

from PyInstaller.utils.hooks import collect_data_files

from anygpu.errors import UnsupportedError
from anygpu.ort import library_path

hiddenimports = ["anygpu.ort.entry", "anygpu.ort.standin", "anygpu.ort.standin.genai"]
datas = collect_data_files("anygpu.ort.capi", includes=["*.json"])
with contextlib.suppress(UnsupportedError):
    binaries = [(library_path(), "anygpu/ort/loader")]
