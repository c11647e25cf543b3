"""Read and write NumPy's .npy and .npz files, never with pickles."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from anygpu.cli import console
from anygpu.errors import InputError
from anygpu.ir.dtypes import is_added, native


def read_npy(path: Path) -> NDArray[Any]:
    with _reading(path), path.open("rb") as file:
        return _read_array(file)


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                arrays[member.removesuffix(".npy")] = _read_array(file)
    return arrays


def write_npy(file: IO[bytes], name: str, array: NDArray[Any]) -> None:
    if array.dtype == object:
        array = array.astype(str)
    elif is_added(array.dtype):
        console.note(f"saving {name!r} as float32, because NumPy's files have no {array.dtype}")
        array = array.astype(np.float32)
    np.save(file, array, allow_pickle=False)


def _member(name: str) -> str:
    """Whoever unpacks the archive takes its members' names for paths."""
    if "\0" not in name and ".." not in re.split(r"[/\\]", name):
        return name
    console.note(f"saving {name!r} as {(quoted := quote(name, safe=''))!r}")
    return quoted


def write_npz(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    # np.savez takes names as keywords, so it cannot save an output that is called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{_member(name)}.npy", "w", force_zip64=True) as member:
                write_npy(member, name, array)


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    return native(np.lib.format.read_array(file, allow_pickle=False))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {console.reason(error)}") from error
    # Damage surfaces as errors of many types, from zipfile, zlib and the header's parser.
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or is not a plain {path.suffix} file: {console.reason(error)}"
        ) from error
