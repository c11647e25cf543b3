"""Patches an imported onnxruntime-genai so that our provider stands in for DirectML's.

Its `Config` cannot be read, so each keeps a note of the providers that it has been asked for.
"""

import functools
import importlib
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from anygpu.onnx import genai
from anygpu.ort.loader import library_path
from anygpu.ort.standin import counting, forks
from anygpu.ort.standin.choice import OURS, Providers, for_us
from anygpu.ort.standin.offers import replace_everywhere
from anygpu.ort.standin.state import STATE

_asked: weakref.WeakKeyDictionary[Any, Providers] = weakref.WeakKeyDictionary()


def _in_folder(folder: str) -> Providers:
    """Empty if the file is not as usual, which is for onnxruntime-genai to say."""
    if (decoder := genai.decoder_in(Path(folder))) is None:
        return {}
    with suppress(OSError):
        if "cuda" in decoder.providers and b"QMoE" in Path(folder, decoder.filename).read_bytes():
            return {"only CUDA can read its experts": {}}
    return {name: options or {} for name, options in decoder.providers.items()}


def _is_ours(asked: Providers) -> bool:
    if not {"dml", genai.provider_name(OURS)}.isdisjoint(asked):
        return True
    return STATE.settings.all and asked.keys() <= {"cpu", "cuda", "webgpu"}


@functools.cache
def _patch(native: Any) -> None:
    config, model = native.Config, native.Model
    create, load = config.__init__, model.__init__
    append, clear, set_option = (
        config.append_provider,
        config.clear_providers,
        config.set_provider_option,
    )
    register = functools.cache(
        lambda: native.register_execution_provider_library("anygpu exec", library_path())
    )

    def create_noted(self: Any, path: str, *rest: Any, **named: Any) -> None:
        create(self, path, *rest, **named)
        _asked[self] = _in_folder(path)

    def append_noted(self: Any, name: str) -> None:
        append(self, name)
        _asked.setdefault(self, {}).setdefault(genai.provider_name(name), {})

    def clear_noted(self: Any) -> None:
        clear(self)
        _asked[self] = {}

    def set_noted(self: Any, provider: str, name: str, value: str) -> None:
        set_option(self, provider, name, value)
        _asked.setdefault(self, {}).setdefault(genai.provider_name(provider), {})[name] = value

    def load_served(self: Any, source: Any) -> None:
        if isinstance(source, str) and _is_ours(_in_folder(source)):
            source = config(source)
        if isinstance(source, config) and _is_ours(asked := _asked.get(source, {})):
            clear(source)
            if forks.may_use_device():
                register()
                append(source, OURS)
                for option in for_us(asked.get("dml", {})).items():
                    set_option(source, OURS, *option)
        load(self, source)

    config.__init__, config.append_provider = create_noted, append_noted
    config.clear_providers, config.set_provider_option = clear_noted, set_noted
    model.__init__ = load_served
    replace_everywhere(native.is_dml_available, lambda: True)
    if (folder := STATE.settings.tallies) is not None:
        counting.save_after(native.Generator, ["append_tokens", "generate_next_token"], folder)


def serve(encoded_settings: str) -> None:
    STATE.adopt(encoded_settings)
    _patch(importlib.import_module("onnxruntime_genai"))
