"""Write a model's outputs to a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anygpu import TensorInfo, files
from anygpu.cli import console
from anygpu.cli.arrays import write_npy, write_npz
from anygpu.errors import InputError
from anygpu.images.decoding import Timing
from anygpu.images.delivery import holds_several, save, writable_format
from anygpu.ir.dtypes import Array

ARRAY_SUFFIXES = (".npy", ".npz")


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be written, before any time is spent on the model."""
    exists = os.path.exists(path)
    if exists and not os.path.isfile(path):
        problem = "it is a folder" if os.path.isdir(path) else "it is not an ordinary file"
    elif path.suffix.lower() not in ARRAY_SUFFIXES and writable_format(path) is None:
        problem = "its name must end in .npy, .npz or an image's suffix, such as .png"
    elif not os.path.isdir(path.parent):
        problem = f"there is no folder {path.parent}"
    elif not os.access(path if exists else path.parent, os.W_OK):
        problem = "permission denied"
    else:
        return
    raise InputError(f"cannot write {path}: {problem}")


def check_outputs_fit(outputs: Sequence[TensorInfo], path: Path) -> None:
    """Refuse a path that would lose an output."""
    if len(outputs) != 1 and path.suffix.lower() != ".npz":
        names = ", ".join(repr(info.name) for info in outputs)
        raise InputError(
            f"the model has {len(outputs)} outputs ({names}), which need a .npz file, not {path}"
        )


def destinations(outputs: Sequence[TensorInfo], path: Path | None) -> dict[str, str]:
    """What to ask a session for, to write this file."""
    is_picture = path is not None and path.suffix.lower() not in ARRAY_SUFFIXES
    return {outputs[0].name: "image"} if is_picture else {}


def files_for(path: Path, pages: int, animated: bool) -> list[Path]:
    """The path itself or, if its format cannot hold so many pages, a numbered one for each."""
    if pages == 1 or path.suffix.lower() in ARRAY_SUFFIXES or holds_several(path, animated):
        return [path]
    digits = len(str(pages))
    return [path.with_stem(f"{path.stem}-page-{n:0{digits}}") for n in range(1, pages + 1)]


def write_outputs(
    pages: Sequence[Mapping[str, Any]], paths: Sequence[Path], timings: Sequence[Timing]
) -> str:
    """Write each page's results in the format that the suffix names, and describe them."""
    path, suffix = paths[0], paths[0].suffix.lower()
    if suffix not in ARRAY_SUFFIXES:
        [name] = pages[0]
        images = [results[name] for results in pages]
        if batch := next((x for x in images if isinstance(x, list)), None):
            raise InputError(f"output {name!r} has {len(batch)} pictures; write it to a .npy file")
        parts = [images] if len(paths) == 1 else [[image] for image in images]
        for part, each in zip(parts, paths, strict=True):
            save(part, each, console.note, timings)
        sizes = ", ".join(dict.fromkeys(f"{image.width}×{image.height}" for image in images))
        return sizes if len(images) == 1 else f"{len(images)} pages of {sizes}"

    arrays = {name: _joined(name, [x[name] for x in pages], path) for name in pages[0]}
    with files.replacing(path) as file:
        if suffix == ".npz":
            write_npz(file, arrays)
        else:
            write_npy(file, *next(iter(arrays.items())))
    return "; ".join(f"{name}: {each.dtype} {list(each.shape)}" for name, each in arrays.items())


def _joined(name: str, results: Sequence[Any], path: Path) -> Array:
    """Pages follow each other on the axis of the batch, or else on a new one."""
    arrays = [_as_array(name, result, path) for result in results]
    if len(arrays) == 1:
        return arrays[0]
    if len(shapes := sorted({x.shape for x in arrays})) > 1:
        raise InputError(
            f"for the pages, output {name!r} has the shapes {shapes}, which {path} cannot hold "
            "as one array; --resize gives them one size"
        )
    return np.concatenate(arrays) if shapes[0][:1] == (1,) else np.stack(arrays)


def _as_array(name: str, result: Any, path: Path) -> Array:
    """Maps with the same keys, as a classifier gives them, become records with those fields."""
    if isinstance(result, np.ndarray):
        return result
    rows = result if isinstance(result, list) else [result]
    if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        raise InputError(f"output {name!r} is not a tensor, so {path} cannot hold it")
    fields = [(str(key), np.float32) for key in rows[0]] if rows else np.float32
    return np.array([tuple(row[key] for key in rows[0]) for row in rows], fields)
