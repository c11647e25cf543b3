"""A folder of SPIR-V: a file for each shader, named after its source, and a manifest."""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from anygpu import files
from anygpu.backends import cache
from anygpu.backends.base import Shader
from anygpu.errors import FallbackWarning, InputError
from anygpu.version import __version__

FORMAT = 1
MANIFEST = "anygpu-shaders.json"
VARIABLE = "ANYGPU_SHADERS"

Location: TypeAlias = str | os.PathLike[str]


@functools.cache
def version() -> str:
    """The same in a checkout, a wheel and a frozen application, on any system."""
    kernels = cache.kernels_key(".slang")
    return f"{__version__}+{kernels[:8]}"


@functools.lru_cache(1024)
def key_of(source: str) -> str:
    return _digest(source.encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Unusable(Exception):
    """Says what is wrong with a folder."""


class Folder:
    """`profiles` has the meta-commands that the shaders of each profile include."""

    def __init__(self, path: Path) -> None:
        self.path, manifest = path, _manifest(path)
        if (manifest.get("format"), manifest.get("anygpu")) != (FORMAT, version()):
            made_by = manifest.get("anygpu")
            raise Unusable(f"they are for anygpu {made_by}, and this is {version()}")
        try:
            self.profiles = {f"{k}": [*map(str, x)] for k, x in manifest["profiles"].items()}
            self.digests = {f"{k}": f"{x}" for k, x in manifest["shaders"].items()}
            self.kernels = set(map(str, manifest["kernels"]))
        except (KeyError, AttributeError, TypeError):
            raise Unusable(f"{MANIFEST} is damaged") from None

    def __contains__(self, shader: Shader) -> bool:
        return key_of(shader.source) in self.digests

    def load(self, source: str) -> bytes | None:
        """Drivers crash on damaged shaders, so each is checked."""
        if (key := key_of(source)) not in self.digests:
            return None
        path = self.path / f"{key}.spv"
        try:
            if _digest(code := path.read_bytes()) == self.digests[key]:
                return code
            problem = "it is damaged"
        except OSError as error:
            problem = files.reason(error)
        warnings.warn(f"ignoring the shader {path}: {problem}", FallbackWarning, stacklevel=2)
        return None


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except OSError as error:
        raise Unusable(f"{MANIFEST} cannot be read: {files.reason(error)}") from None
    except (ValueError, RecursionError):
        manifest = None
    if not isinstance(manifest, dict):
        raise Unusable(f"{MANIFEST} is damaged")
    return manifest


_opened: dict[Path, Folder | None] = {}


def opened(location: Location | None) -> Folder | None:
    """The folder there, or else that of ANYGPU_SHADERS. One that is unusable warns once."""
    if location is not None and not isinstance(location, str | os.PathLike):
        raise InputError(f"shaders must be the path of a folder, not {location!r}")
    if not (location := location or os.environ.get(VARIABLE)):
        return None
    path = Path(location).absolute()
    if path not in _opened:
        try:
            _opened.setdefault(path, Folder(path))
        except Unusable as reason:
            _opened[path] = None
            message = f"ignoring the shaders in {path}: {reason}. `anygpu precompile` writes them"
            warnings.warn(message, FallbackWarning, stacklevel=4)
    return _opened[path]


def add(
    path: Path,
    shaders: Mapping[str, bytes],
    kernels: Collection[str],
    profiles: Mapping[str, Collection[str]],
) -> None:
    """Write shaders, by their keys. The folder keeps those that it has, unless they are stale."""
    try:
        kept = Folder(path)
        digests, metacommands, kernels = kept.digests, kept.profiles, {*kernels, *kept.kernels}
    except Unusable:
        digests, metacommands = {}, {}
    digests |= {key: _digest(code) for key, code in shaders.items()}
    for name, used in profiles.items():
        metacommands[name] = sorted({*metacommands.get(name, ()), *used})
    manifest = {
        "format": FORMAT,
        "anygpu": version(),
        "profiles": metacommands,
        "kernels": sorted(kernels),
        "shaders": digests,
    }
    try:
        path.mkdir(parents=True, exist_ok=True)
        stale = _listed(path) - digests.keys()
        for key, code in shaders.items():
            (path / f"{key}.spv").write_bytes(code)
        with files.replacing(path / MANIFEST) as file:
            file.write(json.dumps(manifest, indent=1, sort_keys=True).encode())
        for each in path.glob("*.spv"):
            if each.stem in stale:
                each.unlink()
    except OSError as error:
        raise InputError(f"cannot write to {path}: {files.reason(error)}") from None
    _opened.pop(path.absolute(), None)


def _listed(path: Path) -> set[str]:
    """The keys in a manifest of any version. Other files are not ours to remove."""
    try:
        shaders = _manifest(path).get("shaders")
    except Unusable:
        return set()
    return set(shaders) if isinstance(shaders, dict) else set()
