"""What a program's processes did with the PyTorch device. Each leaves a file as it ends."""

import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SUFFIX = ".torch"


class Use(NamedTuple):
    devices: set[str]
    fallbacks: Counter[str]


def save(folder: str, device: str, fallbacks: dict[str, int]) -> None:
    with (
        suppress(OSError),  # the folder is gone if this process has outlived the program
        tempfile.NamedTemporaryFile("w", suffix=_SUFFIX, dir=folder, delete=False) as file,
    ):
        json.dump([device, fallbacks], file)


def total(folder: str) -> Use:
    use = Use(set(), Counter())
    for path in Path(folder).glob(f"*{_SUFFIX}"):
        with suppress(json.JSONDecodeError):  # its process was killed as it wrote
            device, fallbacks = json.loads(path.read_bytes())
            use.devices.add(device)
            use.fallbacks.update(fallbacks)
    return use
