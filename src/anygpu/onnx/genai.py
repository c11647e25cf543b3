"""What onnxruntime-genai's configuration, in a model's folder, says that the model does not."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

CONFIG = "genai_config.json"
_WITH_OWN_LAYOUTS = {"cuda", "nvtensorrtrtx"}


def provider_name(spelling: str) -> str:
    return spelling.lower().removesuffix("executionprovider")


class _SessionOptions(msgspec.Struct):
    provider_options: list[dict[str, Any]] = []


class Decoder(msgspec.Struct):
    filename: str = ""  # a pipeline has several files instead
    session_options: _SessionOptions = msgspec.field(default_factory=_SessionOptions)

    @property
    def providers(self) -> dict[str, Any]:
        listed = self.session_options.provider_options
        return {provider_name(name): options for each in listed for name, options in each.items()}

    @property
    def has_own_layouts(self) -> bool:
        """Whether experts' weights are by default packed so that only its provider reads them."""
        return not _WITH_OWN_LAYOUTS.isdisjoint(self.providers)


def decoder_in(folder: Path) -> Decoder | None:
    """None unless the folder has a valid configuration."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if (path := folder / CONFIG).is_file():
            config = msgspec.json.decode(path.read_text("utf-8-sig"))
            return msgspec.convert(config["model"]["decoder"], Decoder)
    return None


def decoder_near(model: Path | None) -> Decoder | None:
    """That of the model's folder, or of the one above."""
    return next(filter(None, map(decoder_in, model.parents[:2] if model else ())), None)
