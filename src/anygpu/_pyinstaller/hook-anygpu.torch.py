"""The lowerings and the integrations are imported by name."""

import pkgutil
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "torch"

hiddenimports = [
    f"anygpu.torch.{package}.{x.name}"
    for package in ("lowerings", "integrations")
    for x in pkgutil.iter_modules([str(_FOLDER / package)])
]
