"""Runs models and single nodes on ONNX Runtime, if that is installed."""

import copy
import functools
import importlib
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnx import helper

from anygpu import activity
from anygpu.errors import InputError, OutOfMemoryError, UnsupportedError
from anygpu.onnx import assertions, external
from anygpu.onnx.model import Model, flattened
from anygpu.session.cpu import ort_values

_LOG_ONLY_FATAL = 4  # its errors come to us as exceptions
_MOST_THREAD_POOLS = 256
_POLL_SECONDS = 0.02
_SAFE_IR_VERSION = 10

# Sets a session's options, and gives its providers unless it has added them to the options.
Configure = Callable[[Any], list[Any] | None]


def _for_cpu(options: Any) -> list[Any]:
    # Without this, its int8 products saturate on x86 processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return ["CPUExecutionProvider"]


@functools.cache
def onnxruntime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError:
        return None


@contextmanager
def raising(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions have no base class of their own
        if re.search("Failed to allocate memory|bad.alloc", str(error)):
            raise OutOfMemoryError(f"out of memory on the CPU: {str(error).strip()}") from None
        raise kind(f"{what}: {str(error).strip()}") from None


@contextmanager
def _cancellable() -> Iterator[Any]:
    """Options for a run, which a thread terminates if the work is cancelled."""
    is_cancelled = activity.canceller()
    if is_cancelled is None:
        yield None
        return
    activity.check()
    options, ended = onnxruntime().RunOptions(), threading.Event()
    options.log_severity_level = _LOG_ONLY_FATAL

    def watch() -> None:
        while not options.terminate and not ended.wait(_POLL_SECONDS):
            options.terminate = is_cancelled()

    threading.Thread(target=watch, name="anygpu-cancel", daemon=True).start()
    try:
        yield options
    except InputError:
        activity.check()
        raise
    finally:
        ended.set()


class Provider:
    """One ONNX Runtime session. Raises UnsupportedError if there can be none."""

    def __init__(self, model: bytes, configure: Configure = _for_cpu) -> None:
        runtime = onnxruntime()
        if runtime is None:
            raise UnsupportedError("ONNX Runtime is not installed (anygpu's extra `cpu` brings it)")
        options = runtime.SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        with raising(UnsupportedError, "ONNX Runtime cannot load it"):
            self._session = runtime.InferenceSession(model, options, configure(options))
        self._session.disable_fallback()  # or a provider's failure would move it to the CPU
        self._session._model_bytes = None  # a copy of the weights, which only that fallback reads
        self.refusals: Mapping[str, str] = {}  # what the failure of a node of ours means
        self.output_types: dict[str, str] = {x.name: x.type for x in self._session.get_outputs()}
        self._gives_values = any(map(_needs_a_value, self.output_types.values()))
        if self._gives_values:
            self._require_plain_tensors()

    def _require_plain_tensors(self) -> None:
        """The only call that returns the types that NumPy lacks handles little else."""
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        narrow = next(x for x in outputs if _needs_a_value(x.type))
        strings = [x for x in inputs if x.type == "tensor(string)"]
        containers = [x for x in inputs + outputs if "seq(" in x.type or "map(" in x.type]
        if other := next(iter(strings + containers), None):
            raise UnsupportedError(
                f"ONNX Runtime cannot return {narrow.name!r}, a {narrow.type}, from a model that "
                f"also has {other.name!r}, a {other.type}"
            )

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            with _cancellable() as options, raising(InputError, "ONNX Runtime failed"):
                return self._run(feeds, options)
        except InputError as error:
            for name, refusal in self.refusals.items():
                if name in str(error):
                    raise InputError(refusal) from None
            raise

    def _run(self, feeds: Mapping[str, Any], options: Any) -> list[Any]:
        given = {
            name: ort_values.from_array(onnxruntime(), x)
            if self._gives_values or ort_values.is_needed_for_array(x)
            else x
            for name, x in feeds.items()
        }
        if not self._gives_values:
            return list(self._session.run(None, given, options))
        values = self._session.run_with_ort_values(None, given, options)
        return [ort_values.to_array(x) for x in values]

    def providers(self) -> list[str]:
        return list(self._session.get_providers())

    def nodes_on(self, provider: str) -> list[tuple[str, str]]:
        """Their names and operators. The session must have been told to record these."""
        parts = self._session.get_provider_graph_assignment_info()
        return [(x.name, x.op_type) for p in parts if p.ep_name == provider for x in p.get_nodes()]


def _from_proto(model: Model, proto: onnx.ModelProto, configure: Configure) -> Provider:
    """ONNX Runtime is given no path, since it would read and map the files as they are by now."""
    contents = model.files.weights

    def with_weights(options: Any) -> list[Any] | None:
        if contents:  # it copies them, but only for the main graph's initializers
            options.add_external_initializers_from_files_in_memory(
                list(contents), list(contents.values()), [x.size for x in contents.values()]
            )
        if model.path is not None and any(x.op_type == "EPContext" for x in proto.graph.node):
            options.add_session_config_entry("ep.context_file_path", str(model.path))
        return configure(options)

    with model.files:
        if contents:
            external.inline_nested(proto := copy.deepcopy(proto), contents)
        provider = Provider(proto.SerializeToString(), with_weights)
    model.files.evict()
    return provider


def _with_assertions(model: Model) -> Provider:
    with raising(UnsupportedError, "its nodes are not valid"):
        inserted = assertions.Assertions((checked := flattened(original := model.proto())).graph)
        proto = onnx_ir.to_proto(checked)
    for side in ("input", "output"):  # with the types of maps, which onnx-ir cannot hold
        proto.graph.ClearField(side)
        getattr(proto.graph, side).extend(getattr(original.graph, side))
    provider = _from_proto(model, proto, _for_cpu)
    provider.refusals = inserted.refusals
    return provider


def for_model(model: Model, configure: Configure = _for_cpu) -> Provider:
    if configure is _for_cpu and any(map(assertions.is_needed, model.ir.graph.all_nodes())):
        with suppress(UnsupportedError):  # the model as it is may yet load, or has a better error
            return _with_assertions(model)
    return _from_proto(model, model.proto(), configure)


def _parse_type(text: str) -> onnx.TypeProto:
    """From the way that ONNX Runtime writes one, such as `seq(tensor(float))`."""
    kind, inner = re.findall(r"(\w+)\((.*)\)", text)[0] if "(" in text else ("tensor", text)
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse_type(inner))
    if kind == "map":
        key, value = inner.split(",", 1)
        return helper.make_map_type_proto(
            onnx.TensorProto.DataType.Value(key.upper()), _parse_type(value)
        )
    return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), None)


def _needs_a_value(text: str) -> bool:
    if not text.startswith("tensor("):
        return False
    return ort_values.is_needed_for_type(_parse_type(text).tensor_type.elem_type)


def _type_of(value: onnx_ir.Value, data: Any) -> onnx.TypeProto:
    if "type" in value.meta:
        return _parse_type(value.meta["type"])
    if value.type is not None and not isinstance(value.type, onnx_ir.TensorType):
        return onnx_ir.serde.serialize_type(value.type)
    if isinstance(data, list) and data:
        return helper.make_sequence_type_proto(_type_of(onnx_ir.Value(), data[0]))
    if not isinstance(data, np.ndarray):
        raise UnsupportedError(f"the type of its input {value.name!r} is not known")
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(data.dtype), None)


_of_nodes: weakref.WeakSet[Provider] = weakref.WeakSet()


def _for_one_node(options: Any) -> list[Any]:
    """Each session has threads of its own, and a model may have thousands of such nodes."""
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if len(_of_nodes) >= _MOST_THREAD_POOLS:
        options.intra_op_num_threads = 1
    return _for_cpu(options)


def for_node(
    node: onnx_ir.Node, inputs: Mapping[onnx_ir.Value, Any], opsets: Mapping[str, int]
) -> tuple[Provider, Sequence[onnx_ir.Value]]:
    """A provider for one node, and the outputs that it gives."""
    outputs = [x for x in node.outputs if x.name]
    with raising(UnsupportedError, "it cannot be written down for ONNX Runtime"):
        written = onnx_ir.serde.serialize_node(node)
    graph = helper.make_graph(
        [written],
        "fallback",
        [helper.make_value_info(x.name or "", _type_of(x, data)) for x, data in inputs.items()],
        [onnx.ValueInfoProto(name=x.name) for x in outputs],
    )
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    proto = helper.make_model(graph, opset_imports=imports, ir_version=_SAFE_IR_VERSION)
    provider = Provider(proto.SerializeToString(), _for_one_node)
    _of_nodes.add(provider)
    for x in outputs:  # an empty sequence does not show its type to the node that reads it
        x.meta["type"] = provider.output_types[x.name or ""]
    return provider, outputs
