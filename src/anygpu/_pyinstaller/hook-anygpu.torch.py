"""The lowerings are found by listing their folder."""

import pkgutil
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "torch" / "lowerings"

hiddenimports = [f"anygpu.torch.lowerings.{x.name}" for x in pkgutil.iter_modules([str(_FOLDER)])]
