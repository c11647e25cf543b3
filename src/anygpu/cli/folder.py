"""Which files of a folder to run a model on, and where their results go."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from anygpu import TensorInfo, files
from anygpu.cli import console
from anygpu.cli.outputs import ARRAY_SUFFIXES
from anygpu.errors import InputError
from anygpu.images.decoding import has_several
from anygpu.images.delivery import writable_format


def inputs_in(folder: Path) -> list[Path]:
    """Its pictures and arrays, by their suffixes in any letter case. Hidden files are left out."""
    from PIL import Image

    readable = {x for x, name in Image.registered_extensions().items() if name in Image.OPEN}
    readable |= {*ARRAY_SUFFIXES, ".heic", ".heif", ".jxl"}  # these last need a plug-in, and say so
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {files.reason(error)}") from error
    # A pipe would block for ever. A broken link stays, so that it gets an error.
    ordinary = (path for path in visible if os.path.isfile(path) or not os.path.exists(path))
    found = [path for path in ordinary if path.suffix.lower() in readable]
    if not found:
        raise InputError(f"{folder} has no pictures, .npy or .npz files")
    if others := sorted(path.name for path in {*visible} - {*found}):
        console.note(f"leaving out {len(others)} folders or other files, such as {others[0]}")
    return found


def _suffix(outputs: Sequence[TensorInfo], source: Path, chosen: str | None) -> str:
    if chosen is not None:
        return "." + chosen.removeprefix(".")
    if len(outputs) > 1:
        return ".npz"
    if outputs[0].kind != "image" or source.suffix.lower() in ARRAY_SUFFIXES:
        return ".npy"
    return source.suffix if writable_format(source) and has_several(source) else ".png"


def results_for(
    sources: Sequence[Path], folder: Path, outputs: Sequence[TensorInfo], suffix: str | None
) -> list[Path]:
    """A file in `folder` for each source. Where names would meet, they keep their old suffixes."""
    suffixes = [_suffix(outputs, source, suffix) for source in sources]
    if suffixes[0].lower() not in ARRAY_SUFFIXES and not writable_format(Path(f"a{suffixes[0]}")):
        raise InputError(f"--format must be npy, npz or an image's suffix, not {suffix!r}")
    real = files.resolved(folder)
    if os.path.exists(real) and not real.is_dir():
        raise InputError(f"the input is a folder, so the output {folder} must be one too")
    if real.is_dir() and real.samefile(sources[0].parent):
        raise InputError(f"results in {folder} could overwrite its inputs; choose another folder")

    # Some file systems ignore the letter case.
    stems = Counter(source.stem.casefold() for source in sources)
    targets, taken = [], set()
    for source, ending in zip(sources, suffixes, strict=True):
        stem = source.name if stems[source.stem.casefold()] > 1 else source.stem
        numbered = (f"{stem}-{number}{ending}" for number in itertools.count(2))
        name = next(
            x for x in itertools.chain([stem + ending], numbered) if x.casefold() not in taken
        )
        taken.add(name.casefold())
        targets.append(folder / name)
    return targets


def create(folder: Path) -> None:
    try:
        files.resolved(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {folder}: {files.reason(error)}") from error
