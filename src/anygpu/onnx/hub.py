"""Models on the Hugging Face Hub, which `huggingface_hub` downloads and caches."""

import contextlib
import importlib
import posixpath
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anygpu.errors import ModelError

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.*[^/])")


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None
    file: str

    @staticmethod
    def parse(text: str) -> "Address | None":
        """None if `text` is an ordinary path."""
        if not text.lower().startswith(SCHEME):
            return None
        match = _ADDRESS.fullmatch(text[len(SCHEME) :])
        if match is None or ".." in match["file"].split("/"):
            raise ModelError(f"{text} must have the form hf://owner/repository[@revision]/file")
        return Address(**match.groupdict())

    @staticmethod
    def of_folder(text: str) -> "Address":
        """Its `file` is empty for a whole repository."""
        match = _ADDRESS.fullmatch(f"{text[len(SCHEME) :].rstrip('/')}/.")
        if match is None or ".." in match["file"].split("/"):
            raise ModelError(f"{text} must have the form hf://owner/repository[@revision][/folder]")
        return Address(**match.groupdict()).at(match["file"][:-2])

    def at(self, file: str) -> "Address":
        return replace(self, file=file)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{SCHEME}{self.repository}{revision}/{self.file}"

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            hub = importlib.import_module("huggingface_hub")
        except ImportError:
            raise ModelError(
                f"{self} needs huggingface_hub, which the extra `hub` brings"
            ) from None
        if sys.stderr is None:  # a windowed application, where the bar would fail the download
            hub.utils.disable_progress_bars()
        try:
            yield hub
        except Exception as error:  # its own, its HTTP library's and the disk's
            reason = " ".join(str(error).split()) or type(error).__name__
            raise ModelError(f"cannot download {self}: {reason}") from error

    def download(self) -> Path:
        """It shows a progress bar, and takes the cached file if the Hub cannot be reached."""
        with self._client() as hub:
            return Path(hub.hf_hub_download(self.repository, self.file, revision=self.revision))

    def files_of_repository(self) -> list[str]:
        """If the Hub cannot be reached, those that are in the cache."""
        with self._client() as hub:
            try:
                return list(hub.list_repo_files(self.repository, revision=self.revision))
            except Exception as error:
                asked = {"revision": self.revision, "local_files_only": True, "allow_patterns": ""}
                try:
                    root = Path(hub.snapshot_download(self.repository, **asked))
                except OSError:
                    raise error from None
                return [x.relative_to(root).as_posix() for x in root.rglob("*") if x.is_file()]

    def download_beside(self, model: Path, weights: Path) -> None:
        """Fetch `weights` from the commit that `model` came from, so that the two match."""
        commit = model.parents[self.file.count("/")].name  # the cache has a folder for each
        name = weights.relative_to(model.parent.absolute()).as_posix()
        file = posixpath.join(posixpath.dirname(self.file), name)
        replace(self, revision=commit, file=file).download()
