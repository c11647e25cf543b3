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
from anygpu.images.delivery import save, writable_format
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


def check_outputs_fit(outputs: Sequence[TensorInfo], path: Path, sources: Sequence[Path]) -> None:
    """Refuse a path that would lose something: an output, or a file that the run reads."""
    if len(outputs) != 1 and path.suffix.lower() != ".npz":
        names = ", ".join(repr(info.name) for info in outputs)
        raise InputError(
            f"the model has {len(outputs)} outputs ({names}), which need a .npz file, not {path}"
        )
    for source in sources:
        if os.path.exists(source) and os.path.exists(path) and path.samefile(source):
            raise InputError(f"writing {path} would overwrite the input {source}")


def destinations(outputs: Sequence[TensorInfo], path: Path | None) -> dict[str, str]:
    """What to ask a session for, to write this file."""
    is_picture = path is not None and path.suffix.lower() not in ARRAY_SUFFIXES
    return {outputs[0].name: "image"} if is_picture else {}


def write_outputs(results: Mapping[str, Any], path: Path) -> str:
    """Write the results in the format that the path's suffix names, and describe them."""
    suffix = path.suffix.lower()
    if suffix not in ARRAY_SUFFIXES:
        [(name, image)] = results.items()
        if isinstance(image, list):
            raise InputError(f"output {name!r} has {len(image)} pictures; write it to a .npy file")
        save(image, path, console.note)
        return f"{image.width}×{image.height}"

    arrays = {name: _as_array(name, result, path) for name, result in results.items()}
    with files.replacing(path) as file:
        if suffix == ".npz":
            write_npz(file, arrays)
        else:
            write_npy(file, *next(iter(arrays.items())))
    return "; ".join(f"{name}: {each.dtype} {list(each.shape)}" for name, each in arrays.items())


def _as_array(name: str, result: Any, path: Path) -> Array:
    """Maps with the same keys, as a classifier gives them, become records with those fields."""
    if isinstance(result, np.ndarray):
        return result
    rows = result if isinstance(result, list) else [result]
    if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        raise InputError(f"output {name!r} is not a tensor, so {path} cannot hold it")
    fields = [(str(key), np.float32) for key in rows[0]] if rows else np.float32
    return np.array([tuple(row[key] for key in rows[0]) for row in rows], fields)
