"""A model as a session holds it: parsed only once something has to be compiled."""

import contextlib
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from anygpu.errors import ModelError
from anygpu.module import file
from anygpu.module.interface import Interface
from anygpu.onnx import genai
from anygpu.onnx.files import MODEL, ModelFiles, Packed, Source

if TYPE_CHECKING:
    from anygpu.onnx.model import Model


class LoadedModel:
    """A model that has been seen before is not checked again, and ONNX is not even imported."""

    def __init__(
        self, source: "Source | Packed", sizes: Mapping[str, int] | None, batch: int | None
    ) -> None:
        self.files, self._fixed = ModelFiles(source), (sizes, batch)
        self._parsed: Model | None = None
        self._lock = threading.Lock()
        # Stands for the model without its files of weights. None if it cannot be cached.
        self.key = (
            file.key_of(self.files.model_digest, sizes, batch) if self.files.proto is None else None
        )
        if (interface := self._cached()) is None:
            interface = self.parsed().interface()
            if self.key is not None:
                file.store(self.key, interface)
        self.interface = interface
        self.check_experts(self.files.path)

    def check_experts(self, path: Path | None) -> None:
        """Only the folder that the model came from says how their weights are laid out."""
        decoder = genai.decoder_near(path)
        if decoder and decoder.has_own_layouts and b"QMoE" in self.files.contents[MODEL].tobytes():
            nodes = (x for x in self.parsed().ir.graph.all_nodes() if x.op_type == "QMoE")
            if any(x.attributes.get_int("weights_prepacked", -1) for x in nodes):
                raise ModelError(
                    f"the experts of {path} are in a layout that only CUDA's kernels read; "
                    "build it for another provider, or with qmoe_weights_prepacked=0"
                )

    def _cached(self) -> Interface | None:
        """Parsing says better what is wrong with a file of weights."""
        if self.key is not None and (interface := file.load(self.key, Interface)) is not None:
            with contextlib.suppress(ModelError):
                if all(self.files.open(x).size == size for x, size in interface.files.items()):
                    return interface
        return None

    def parsed(self) -> "Model":
        from anygpu.onnx.model import Model

        with self._lock:
            if self._parsed is None:
                self._parsed = Model(self.files, *self._fixed)
            return self._parsed
