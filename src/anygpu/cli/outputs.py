"""Write a model's outputs to a file, without ever losing what was there."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from anygpu import TensorInfo
from anygpu.cli import console
from anygpu.cli.arrays import write_npy, write_npz
from anygpu.cli.images import ImageConverter
from anygpu.cli.pictures import writable_format, write_picture
from anygpu.errors import InputError


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be written, before any time is spent on the model."""
    exists = os.path.exists(path)
    if exists and not os.path.isfile(path):
        problem = "it is a folder" if os.path.isdir(path) else "it is not an ordinary file"
    elif path.suffix.lower() not in (".npy", ".npz") and writable_format(path) is None:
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


def write_outputs(results: Mapping[str, NDArray[Any]], path: Path, images: ImageConverter) -> str:
    """Write the results in the format that the path's suffix names, and describe them."""
    for name, result in results.items():
        if not isinstance(result, np.ndarray):
            raise InputError(f"output {name!r} is not a tensor, so {path} cannot hold it")

    suffix = path.suffix.lower()
    with _replacing(path) as file:
        if suffix == ".npz":
            write_npz(file, results)
        else:
            [(name, array)] = results.items()
            if suffix == ".npy":
                write_npy(file, name, array)
            else:
                picture = images.to_picture(name, array, path)
                write_picture(file, picture)
                return f"{picture.image.width}×{picture.image.height}"
    return "; ".join(f"{name}: {each.dtype} {list(each.shape)}" for name, each in results.items())


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Give a new file that takes the path's place only once it is complete."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".anygpu-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("x+b") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {console.reason(error)}") from error
    finally:
        if os.path.exists(partial):
            partial.unlink()
