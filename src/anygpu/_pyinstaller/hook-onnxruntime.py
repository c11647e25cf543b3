"""Its report on the machine imports every framework that is installed."""

from PyInstaller.utils.hooks import collect_dynamic_libs

# This hook takes the place of PyInstaller's own, which collects the providers' libraries.
binaries = collect_dynamic_libs("onnxruntime")
excludedimports = ["onnxruntime.transformers", "psutil"]
