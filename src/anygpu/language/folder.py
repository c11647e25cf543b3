"""What a language model's folder says: onnxruntime-genai's, Optimum's or Transformers.js's."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from anygpu import files
from anygpu.errors import InputError, ModelError
from anygpu.onnx import genai, hub

# Where a folder has several, the first of these is taken.
_FILES = [
    f"{name}{variant}.onnx"
    for name in ("model", "decoder_model_merged")
    for variant in ("_q4f16", "_fp16", "_q4", "", "_quantized")
]
_LEAST_SLACK = 256  # tokens that a sliding window's cache takes in place before it has to shift

T = TypeVar("T")


class Defaults(msgspec.Struct):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    eos_token_id: int | list[int] | None = None


class _Window(msgspec.Struct):
    window_size: int
    layers: list[int] = []
    cache_slack: int = 0


class _Decoder(msgspec.Struct):
    filename: str
    head_size: int | None = None
    sliding_window: _Window | None = None


class _GenaiModel(msgspec.Struct):
    decoder: _Decoder
    context_length: int
    eos_token_id: int | list[int] | None = None


class _GenaiConfig(msgspec.Struct):
    model: _GenaiModel
    search: Defaults = msgspec.field(default_factory=Defaults)


class _Config(Defaults):
    """Hugging Face's config.json."""

    max_position_embeddings: int | None = None
    n_positions: int | None = None
    head_dim: int | None = None
    is_encoder_decoder: bool = False
    text_config: "_Config | None" = None


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


class Folder:
    """`source` may also name one ONNX file, in the folder or in its subfolder `onnx`."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a language model is a folder's path, not {type(source).__name__}")
        self.label, self._remote = os.fspath(source), None
        if isinstance(source, str) and source.lower().startswith(hub.SCHEME):
            self._remote = address = hub.Address.of_folder(source)
            path = Path(address.file)
            self._listed = set(map(Path, address.files_of_repository()))
        elif not (path := Path(source).absolute()).exists():
            raise ModelError(f"the folder {self.label} does not exist")
        named = path if path.suffix == ".onnx" and self._has(path) else None
        self._path = path if named is None else path.parent
        if self._path.name == "onnx" and not self._has(self._path / "tokenizer.json"):
            self._path = self._path.parent

        self.windows: dict[int, int] = {}  # the entries of each layer whose cache has a fixed size
        if (config := self.json(genai.CONFIG, _GenaiConfig)) is not None:
            file = self._read_genai(config)
        else:
            self._read_transformers()
            file = named or self._only_model()
        if not self._has(file := named or file):
            raise ModelError(f"{self.label} lacks {file.name}, which its genai_config.json names")
        self.model = str(self._remote.at(file.as_posix()) if self._remote else file)

    def _read_genai(self, config: _GenaiConfig) -> Path:
        model, decoder = config.model, config.model.decoder
        self.context, self.head_size = model.context_length, decoder.head_size
        self.defaults, self.ends = config.search, {*_listed(model.eos_token_id)}
        if (window := decoder.sliding_window) is not None:
            slack = max(window.cache_slack, _LEAST_SLACK)
            self.windows = dict.fromkeys(window.layers, window.window_size + slack)
        if files.leaves_folder(decoder.filename):
            raise ModelError(
                f"{self.label} names the file {decoder.filename!r}, outside its folder"
            )
        return self._path / decoder.filename

    def _read_transformers(self) -> None:
        if (config := self.json("config.json", _Config)) is None:
            raise ModelError(f"{self.label} has neither genai_config.json nor config.json")
        if config.is_encoder_decoder:
            raise ModelError(f"{self.label} has an encoder too; only a decoder alone can be loaded")
        text = config.text_config or config
        self.context = text.max_position_embeddings or text.n_positions or 2**31 - 1
        self.head_size = text.head_dim
        self.defaults = self.json("generation_config.json", Defaults) or text
        self.ends = {
            x for each in (self.defaults, config, text) for x in _listed(each.eos_token_id)
        }

    def _only_model(self) -> Path:
        places = self._path, self._path / "onnx"
        for path in (place / name for name in _FILES for place in places):
            if self._has(path):
                return path
        listed = self._listed if self._remote else (x for y in places for x in y.glob("*.onnx"))
        found = sorted(x for x in listed if x.parent in places and x.suffix == ".onnx")
        if len(found) == 1:
            return found[0]
        if found:
            raise ModelError(f"{self.label} has {', '.join(x.name for x in found)}: name one")
        raise ModelError(
            f"{self.label} has no .onnx file; onnxruntime-genai's builder and Optimum make one"
        )

    def _has(self, path: Path) -> bool:
        return path in self._listed if self._remote else path.is_file()

    def text(self, name: str) -> str | None:
        """None if the folder has no such file."""
        if not self._has(path := self._path / name):
            return None
        try:
            path = self._remote.at(path.as_posix()).download() if self._remote else path
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name} of {self.label}: {files.reason(error)}") from None

    def json(self, name: str, kind: type[T]) -> T | None:
        try:
            text = self.text(name)
            return None if text is None else msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ModelError(f"{name} of {self.label} is not valid: {error}") from None
