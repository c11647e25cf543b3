"""ONNX Runtime's variants, which all install the one package `onnxruntime`. It is not imported."""

import collections
import importlib.metadata
import os
import re

_PACKAGE_FILE = "onnxruntime/__init__.py"
_NAMES = re.compile("onnxruntime|ort[-_.]", re.IGNORECASE)  # the second are its nightly builds


def _is_variant(package: importlib.metadata.Distribution) -> bool:
    """Plug-ins and extensions have like names, but folders of their own."""
    metadata = package.metadata  # from Python 3.12, asking for a field that it lacks warns
    if "Name" not in metadata or "Version" not in metadata or not _NAMES.match(metadata["Name"]):
        return False
    if record := package.read_text("RECORD"):
        return any(line.startswith(f"{_PACKAGE_FILE},") for line in record.splitlines())
    return "onnxruntime" in (package.read_text("top_level.txt") or "").split()


def diagnosis() -> str | None:
    """What is wrong with their installation and how to mend it, if anything is."""
    by_folder: dict[str, dict[str, set[str]]] = collections.defaultdict(dict)
    for package in importlib.metadata.distributions():
        try:
            if _is_variant(package):
                found = by_folder[os.path.realpath(str(package.locate_file("")))]
                found.setdefault(package.name, set()).add(package.version)
        except (OSError, ValueError, TypeError, KeyError):  # a damaged record, of any package
            continue
    if not by_folder:
        return None
    folder, found = next(iter(by_folder.items()))  # the first on the path hides the others
    builds = [f"{name} {version}" for name in sorted(found) for version in sorted(found[name])]
    if len(builds) > 1:
        problem = (
            f"{' and '.join(builds)} are installed over each other in {folder}, so ONNX Runtime "
            "is a mixture of their files"
        )
    elif not os.path.exists(os.path.join(folder, _PACKAGE_FILE)):
        problem = (
            f"{builds[0]} has lost its files in {folder}, as happens when another variant of ONNX "
            "Runtime is uninstalled"
        )
    else:
        return None
    return (
        f"{problem}. To mend it, run `pip uninstall -y {' '.join(sorted(found))}`, and then "
        "install only one: `pip install onnxruntime` is all that anygpu needs."
    )
