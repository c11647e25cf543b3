"""The packages of DirectML, as `importlib.metadata` finds them under `anygpu exec`."""

import re
from collections.abc import Iterator
from importlib.metadata import Distribution, MetadataPathFinder, PathDistribution
from pathlib import Path
from typing import Any

_TORCH_DIRECTML = "0.2.5.dev240914"  # its last release, whose functions we have


class _StandIn(PathDistribution):
    def __init__(self, name: str, version: str) -> None:
        super().__init__(Path(__file__).with_name(f"{name.replace('-', '_')}-{version}.dist-info"))
        self._text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: Any) -> str | None:
        return self._text if filename == "METADATA" else None


def _installed(name: str) -> Distribution | None:
    context = MetadataPathFinder.Context(name=name)
    return next(iter(MetadataPathFinder().find_distributions(context)), None)


def find(wanted: str | None, with_torch: bool) -> Iterator[Distribution]:
    """Each exists if the package that we serve it with does."""
    for name in ("onnxruntime-directml", *["torch-directml"] * with_torch):
        is_wanted = not wanted or re.sub(r"[-_.]+", "-", wanted).lower() == name
        if is_wanted and not _installed(name) and (base := _installed(name.partition("-")[0])):
            yield _StandIn(name, _TORCH_DIRECTML if name.startswith("torch") else base.version)
