"""A model's weights, as the session that has the provider would compute with them.

`SessionOptions.add_initializer` replaces a weight only after providers have read the graph, and
only if the new one lies on the device of the nodes that read it. The interface has no getter for
such a weight, so it is read from a session of our own that has the same options.
"""

import ctypes
import enum
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir
from onnx import TensorProto, helper

from anygpu.errors import Error, ModelError
from anygpu.files import leaves_folder
from anygpu.onnx.files import is_beside
from anygpu.ort.capi import graphs, values
from anygpu.ort.capi.api import api, path_at
from anygpu.ort.provider.files import WeightFiles, model_path, read
from anygpu.runtime.queue import as_bytes

_FATAL, _NO_OPTIMISATION = 4, 0
_DEVICE_ALLOCATOR, _DEFAULT_MEMORY = 0, 0
_PLACEHOLDER = TensorProto.BOOL, (0,)  # its type and shape
# These are about the user's model, and would fail on ours or write files.
_OWN_ENTRIES = {b"session.load_model_format": b"ONNX", b"ep.context_enable": b"0"}


class _WeightOrigin(enum.Enum):
    MODEL = enum.auto()
    OPTIONS = enum.auto()
    UNREADABLE = enum.auto()


class Weights:
    """Those of the session with these `options`. Values are handles from its graphs."""

    def __init__(self, options: int) -> None:
        self._options, self._trial = self._clone(options), self._clone(options)
        self._sources: dict[str, _WeightOrigin] = {}
        api.check(api.DisableProfiling(self._options))
        api.check(api.SetOptimizedModelFilePath(self._options, ctypes.c_wchar_p("")))
        api.check(api.SetSessionLogSeverityLevel(self._options, _FATAL))
        api.check(api.SetSessionGraphOptimizationLevel(self._options, _NO_OPTIMISATION))
        api.check(api.SetIntraOpNumThreads(self._options, 1))

    def _clone(self, options: int) -> int:
        clone = api.get(api.CloneSessionOptions, options)
        weakref.finalize(self, api.ReleaseSessionOptions, clone).atexit = False
        return clone

    def obstacle(self, value: int) -> str | None:
        """Why only the CPU's nodes would read the right elements."""
        source = self._source(value)
        if source is _WeightOrigin.UNREADABLE:
            return "a weight from add_initializer cannot be read under the session's other options"
        if source is _WeightOrigin.OPTIONS and not graphs.is_constant(value):
            return "add_initializer replaces the default of an input"
        return None

    def read(
        self, graph: int, value: int, proto: onnx.TensorProto, files: WeightFiles | None = None
    ) -> None:
        """Its bytes go to `files`, or else into the tensor itself."""

        def take(tensor: int) -> None:
            if files is None or not (found := values.locate(tensor)).nbytes:
                values.copy_to_proto(tensor, proto)
            else:
                proto.data_type, proto.dims[:] = found.onnx_type, found.dims
                files.from_memory(proto, as_bytes(found.view))

        if self._source(value) is _WeightOrigin.OPTIONS:
            with self._fetched(proto.name) as tensor:
                take(tensor)
        elif place := _place_in_file(graph, value, proto):
            if files is None:
                proto.raw_data = read(proto.name, *place).tobytes()
            else:
                files.from_file(proto, *place)
        elif tensor := api.get(api.ValueInfo_GetInitializerValue, value):
            take(tensor)
        else:
            raise ModelError(f"ONNX Runtime gives no value for {proto.name!r}")

    def _source(self, value: int) -> _WeightOrigin:
        if not (graphs.is_constant(value) or api.get(api.ValueInfo_IsOptionalGraphInput, value)):
            return _WeightOrigin.MODEL
        if (name := graphs.name_of(value)) not in self._sources:
            self._sources[name] = self._where(name) if self._is_given(name) else _WeightOrigin.MODEL
        return self._sources[name]

    def _is_given(self, name: str) -> bool:
        """Options refuse a second weight of one name."""
        data, kind = ctypes.c_bool(), (_DEVICE_ALLOCATOR, _DEFAULT_MEMORY)
        scalar = ctypes.byref(data), 1, None, 0, TensorProto.BOOL
        with (
            api.owned("MemoryInfo", api.CreateCpuMemoryInfo, *kind) as host,
            api.owned("Value", api.CreateTensorWithDataAsOrtValue, host, *scalar) as tensor,
        ):
            refusal = api.AddInitializer(self._trial, name.encode(), tensor)
        api.ReleaseStatus(refusal)
        return bool(refusal)

    def _where(self, name: str) -> _WeightOrigin:
        try:
            with self._fetched(name) as value:
                tensor = values.locate(value)
        except Error:  # as when the options also have external initializers, which ours lacks
            return _WeightOrigin.UNREADABLE
        is_ignored = (tensor.onnx_type, tensor.dims) == _PLACEHOLDER  # it is not on the host
        return _WeightOrigin.MODEL if is_ignored else _WeightOrigin.OPTIONS

    @contextmanager
    def _fetched(self, name: str) -> Iterator[int]:
        """The result of a model that has nothing but a placeholder for this weight."""
        output = helper.make_tensor_value_info(name, _PLACEHOLDER[0], None)
        placeholder = helper.make_tensor(name, *_PLACEHOLDER, [])
        graph = helper.make_graph([], "weight", [], [output], [placeholder])
        opsets = [helper.make_opsetid("", 18)]
        model = helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()
        for entry in _OWN_ENTRIES.items():
            api.check(api.AddSessionConfigEntry(self._options, *entry))
        source, names = (model, len(model), self._options), (ctypes.c_char_p * 1)(name.encode())
        with (
            api.owned("Env", api.CreateEnv, _FATAL, b"anygpu") as shared,
            api.owned("Session", api.CreateSessionFromArray, shared, *source) as session,
            api.owned("Value", api.Run, session, None, None, None, 0, names, 1) as tensor,
        ):
            yield tensor


def _place_in_file(graph: int, value: int, proto: onnx.TensorProto) -> tuple[Path, int, int] | None:
    """The file, offset and size of external data, with which it describes the tensor.

    ONNX Runtime would read it all in, and fails to for a weight of a graph around this one.
    """
    getter = api.ValueInfo_GetExternalInitializerInfo
    with api.owned("ExternalInitializerInfo", getter, value) as info:
        if not info or (model := model_path(graph)) is None:
            return None
        location = path_at(api.ExternalInitializerInfo_GetFilePath(info))
        offset = api.ExternalInitializerInfo_GetFileOffset(info)
    if leaves_folder(location) or not is_beside(model, model.parent / location):
        return None  # which is for ONNX Runtime to judge
    if not (model.parent / location).is_file():
        return None
    type = graphs.declaration(value).type.tensor_type
    if not type.HasField("shape") or not all(x.HasField("dim_value") for x in type.shape.dim):
        return None
    proto.data_type, proto.dims[:] = type.elem_type, [axis.dim_value for axis in type.shape.dim]
    size = math.ceil(math.prod(proto.dims) * onnx_ir.DataType(type.elem_type).itemsize)
    return model.parent / location, offset, size
