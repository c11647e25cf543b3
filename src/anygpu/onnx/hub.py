"""Models on the Hugging Face Hub, which `huggingface_hub` downloads and caches."""

import importlib
import posixpath
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from anygpu.errors import ModelError

_SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.*[^/])")


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None
    file: str

    @staticmethod
    def parse(text: str) -> "Address | None":
        """None if `text` is an ordinary path."""
        if not text.lower().startswith(_SCHEME):
            return None
        match = _ADDRESS.fullmatch(text[len(_SCHEME) :])
        if match is None or ".." in match["file"].split("/"):
            raise ModelError(f"{text} must have the form hf://owner/repository[@revision]/file")
        return Address(**match.groupdict())

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{_SCHEME}{self.repository}{revision}/{self.file}"

    def download(self) -> Path:
        """It shows a progress bar, and takes the cached file if the Hub cannot be reached."""
        try:
            hub = importlib.import_module("huggingface_hub")
        except ImportError:
            raise ModelError(
                f"{self} needs huggingface_hub, which the extra `hub` brings"
            ) from None
        if sys.stderr is None:  # a windowed application, where the bar would fail the download
            hub.utils.disable_progress_bars()
        try:
            return Path(hub.hf_hub_download(self.repository, self.file, revision=self.revision))
        except Exception as error:  # its own, its HTTP library's and the disk's
            reason = " ".join(str(error).split()) or type(error).__name__
            raise ModelError(f"cannot download {self}: {reason}") from error

    def download_beside(self, model: Path, weights: Path) -> None:
        """Fetch `weights` from the commit that `model` came from, so that the two match."""
        commit = model.parents[self.file.count("/")].name  # the cache has a folder for each
        name = weights.relative_to(model.parent.absolute()).as_posix()
        file = posixpath.join(posixpath.dirname(self.file), name)
        replace(self, revision=commit, file=file).download()
