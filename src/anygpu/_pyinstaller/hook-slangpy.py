"""The shader compiler and SlangPy's devices. `--exclude-module slangpy` leaves all of it out."""

from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, get_package_paths

_LIBRARIES = ["*.dll", "*.dylib", "lib*.so", "lib*.so.*"]
_UNUSED = ["benchmarks", "data", "testing", "tests"]
_FOR_LINKING = ["*.a", "*.lib", "*.pdb", "*.pyi"]

binaries = collect_dynamic_libs("slangpy", search_patterns=_LIBRARIES)
datas = collect_data_files(
    "slangpy", excludes=[*_UNUSED, *(f"**/{name}" for name in _LIBRARIES + _FOR_LINKING)]
)

# Its extension imports these. They are found as files, since importing SlangPy imports PyTorch.
_site, _package = get_package_paths("slangpy")
_modules = (x.relative_to(_site).with_suffix("").parts for x in Path(_package).rglob("*.py"))
hiddenimports = [".".join(x).removesuffix(".__init__") for x in _modules if x[1] not in _UNUSED]
hiddenimports.append("slangpy.slangpy_ext")
excludedimports = ["IPython", "PIL", "imgui_bundle", "torch"]
