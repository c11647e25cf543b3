"""Key-value caches whose past and present are one buffer, with room for the longest sequence.

The group then runs with a `State`, on only the rows that are in use. Each run appends there, and
writes its new rows through to the buffer, which lies on the host. So the buffer is always current,
and the state is a mirror of it, which serves for as long as nobody else has written to it.
"""

import ctypes
import functools
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from anygpu.ir.dtypes import Array
from anygpu.onnx import genai
from anygpu.runtime.memory.tensor import as_array
from anygpu.session.caches import Cache
from anygpu.session.session import Session
from anygpu.session.state import State

AXIS = 2
# Among the inputs and outputs of GroupQueryAttention.
_QUERY, _PASTS, _LAST, _TOTAL, _PRESENTS = 0, slice(3, 5), 5, 6, slice(1, 3)
_MOST_NODES_FOR_THE_TOTAL = 19
_ROWS, _LENGTHS = "anygpu/rows", "anygpu/lengths"

Open: TypeAlias = Callable[[onnx.ModelProto], Session]


@dataclass(eq=False)
class Mirror:
    state: State
    owner: object = None
    length: int = 0  # of the rows that it has


class Lengths(NamedTuple):
    total: int  # of the rows that are in use after a run
    is_even: bool  # whether every sequence is that long


class Step(NamedTuple):
    """What a run has computed. Each buffer is to get its `rows` from `start` on."""

    session: Session
    results: dict[str, Any]
    start: int
    rows: list[Array]


def is_genais(model: Path | None) -> bool:
    """Whether onnxruntime-genai runs this decoder. It leaves a shared buffer's contents alone."""
    is_loaded = False
    with suppress(OSError):
        if sys.platform == "win32":
            is_loaded = bool(ctypes.WinDLL("kernel32").GetModuleHandleW("onnxruntime-genai.dll"))
        else:
            is_loaded = bool(ctypes.CDLL("libonnxruntime-genai.so", os.RTLD_NOLOAD))
    decoder = genai.decoder_in(model.parent) if model and is_loaded else None
    return bool(model and decoder and decoder.filename == model.name)


def _reads(node: onnx.NodeProto) -> list[str]:
    bodies = (x.g for x in node.attribute if x.HasField("g"))
    inner = (
        x for g in bodies for y in (*map(_reads, g.node), [z.name for z in g.output]) for x in y
    )
    return [name for name in (*node.input, *inner) if name]


def _layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that alone go from the graph's inputs to its outputs, and agree on the length."""
    if not (nodes := [x for x in graph.node if x.op_type == "GroupQueryAttention"]):
        return []
    reads = Counter(name for node in graph.node for name in _reads(node))
    inputs = {x.name: x.type.tensor_type.elem_type for x in graph.input}
    outputs = {x.name for x in graph.output}
    found = [
        node
        for node in nodes
        if len(node.output[_PRESENTS]) == 2
        and not any(x.name == "sliding_window_cache" and x.i for x in node.attribute)
        and all(x in inputs and x not in outputs and reads[x] == 1 for x in node.input[_PASTS])
        and all(x in outputs and x not in reads for x in node.output[_PRESENTS])
    ]
    kinds = [(*map(inputs.get, x.input[_PASTS]), x.input[_LAST], x.input[_TOTAL]) for x in found]
    return [
        x for x, kind in zip(found, kinds, strict=True) if kind == kinds[0] and kind[0] == kind[1]
    ]


def _add(graph: onnx.GraphProto, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
    name = name or f"anygpu/{len(graph.node)}"
    graph.node.append(helper.make_node(op, inputs, [name], **attributes))
    return name


def _constant(graph: onnx.GraphProto, number: int, dtype: type = np.int64) -> str:
    return _add(graph, "Constant", value=numpy_helper.from_array(np.array([number], dtype)))


def _part_for(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """The nodes that compute these values."""
    needed, nodes = {*names}, list[onnx.NodeProto]()
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(_reads(node))
            nodes.insert(0, node)
    inputs = [x for x in model.graph.input if x.name in needed]
    weights = [x for x in model.graph.initializer if x.name in needed]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.INT32, None) for name in names]
    graph = helper.make_graph(nodes, "lengths", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def _make_even(graph: onnx.GraphProto, layers: Sequence[onnx.NodeProto]) -> None:
    """Say that every sequence ends at the total, so that where rows go follows from sizes."""
    nodes, ours = [*graph.node], {x.output[_PRESENTS][0] for x in layers}
    graph.ClearField("node")
    for node in nodes:
        if not ours.isdisjoint(node.output):
            total = _add(graph, "Reshape", node.input[_TOTAL], _constant(graph, -1))
            last = _add(graph, "Sub", total, _constant(graph, 1, np.int32))
            shape = _add(graph, "Shape", node.input[_QUERY])
            batch = _add(graph, "Gather", shape, _constant(graph, 0))
            node.input[_LAST] = _add(graph, "Expand", last, batch)
        graph.node.append(node)


def _with_new_rows(
    model: onnx.ModelProto, layers: Sequence[onnx.NodeProto], is_even: bool
) -> onnx.ModelProto:
    """It takes pasts of any length, and also gives all new rows in one output."""
    (changed := onnx.ModelProto()).CopyFrom(model)
    graph = changed.graph
    pasts = {
        x: y for z in layers for x, y in zip(z.input[_PASTS], z.output[_PRESENTS], strict=True)
    }

    add, constant = functools.partial(_add, graph), functools.partial(_constant, graph)
    if is_even:
        _make_even(graph, layers)
    for value in (*graph.input, *graph.output):
        if value.name in pasts:
            element, axes = value.type.tensor_type.elem_type, value.type.tensor_type.shape.dim
            for axis in axes[AXIS : AXIS + 1]:
                axis.dim_param = "anygpu/past"
        elif value.name in pasts.values():
            value.type.tensor_type.ClearField("shape")
    one, axis, flat, end = map(constant, (1, AXIS, -1, 2**62))
    start = add("Gather", add("Shape", next(iter(pasts))), axis)
    rows = [add("Reshape", add("Slice", x, start, end, axis), flat) for x in pasts.values()]
    lengths = [add("Gather", add("Shape", x.input[_QUERY]), one) for x in layers]
    for name, parts, type in ((_ROWS, rows, element), (_LENGTHS, lengths, onnx.TensorProto.INT64)):
        add("Concat", *parts, name=name, axis=0)
        graph.output.append(helper.make_tensor_value_info(name, type, None))
    return changed


class SharedCaches:
    """`pasts` has the input for each present. It is empty if the model has no such caches."""

    def __init__(self, model: onnx.ModelProto, open: Open, open_on_host: Open) -> None:
        self._model, self._open, self._open_on_host = model, open, open_on_host
        self._layers = _layers(model.graph)
        pairs = (zip(x.output[_PRESENTS], x.input[_PASTS], strict=True) for x in self._layers)
        self.pasts = {present: past for layer in pairs for present, past in layer}
        self._lengthy: str | None = None  # an input whose second axis has counted the new tokens
        self._sessions: dict[bool, Session] = {}
        if not self.pasts:
            return
        self._counts = self._layers[0].input[_LAST : _TOTAL + 1]
        self._total = _part_for(model, [*dict.fromkeys(self._counts)])
        self._given = [x.name for x in self._total.graph.input]
        opset = next((x.version for x in model.opset_import if not x.domain), 0)
        is_cheap = len(self._total.graph.node) <= _MOST_NODES_FOR_THE_TOTAL and opset >= 10
        if not is_cheap or not set(self._given).isdisjoint(self.pasts.values()):
            self.pasts = {}

    def _session(self, is_even: bool) -> Session:
        if is_even not in self._sessions:
            self._sessions[is_even] = self._open(_with_new_rows(self._model, self._layers, is_even))
        return self._sessions[is_even]

    @functools.cached_property
    def _counter(self) -> Session:
        """The lengths decide what is submitted, so the GPU would need a round trip for them."""
        return self._open_on_host(self._total)

    def lengths(self, inputs: Mapping[str, Any]) -> Lengths:
        found = self._counter.run({x: as_array(inputs[x]) for x in self._given})
        lasts, totals = (found[x].ravel().tolist() for x in self._counts)
        total = totals[0] if totals else 0
        return Lengths(total, all(last + 1 == total for last in lasts))

    def _pasts(self, mirror: Mirror, buffers: Sequence[Array], start: int) -> dict[str, Any]:
        if start and start == mirror.length:
            return {}
        held = mirror.state._held.values() if start < mirror.length else {}
        return {
            name: Cache(x.whole, x.growth, start)
            if isinstance(x := held.get(name), Cache)
            else buffer[:, :, :start]
            for name, buffer in zip(self.pasts.values(), buffers, strict=True)
        }

    def run(
        self, inputs: dict[str, Any], buffers: Sequence[Array], lengths: Lengths, mirror: Mirror
    ) -> Step:
        """The number of new tokens is guessed. Too large a guess would lose rows, and is redone."""
        total, session = lengths.total, self._session(lengths.is_even)
        counts = (x.shape[1] for x in inputs.values() if len(x.shape) in (2, 3))
        guess = inputs[self._lengthy].shape[1] if self._lengthy else min(counts, default=1)
        while True:
            start = max(total - guess, 0)
            pasts, mirror.length = self._pasts(mirror, buffers, start), 0
            results = session.run(inputs | pasts, mirror.state)
            rows, length = results.pop(_ROWS), min(results.pop(_LENGTHS).tolist())
            if length != guess:
                alike = (k for k, x in inputs.items() if x.shape[1:2] == (length,))
                self._lengthy = next(alike, None)
            if length >= guess:
                break
            guess = length
        mirror.length, held = total, mirror.state._held
        has_appended = (held.bound and len(held.bound._caches) == len(buffers)) or all(
            isinstance(x, Cache) for x in held.values().values()
        )
        if not has_appended:  # as when sequences end in different places
            return Step(session, results, 0, [mirror.state[name] for name in self.pasts.values()])
        parts, at = [], 0
        for batch, heads, _, depth in (x.shape for x in buffers):
            shape = batch, heads, total - start, depth
            parts.append(rows[at : (at := at + math.prod(shape))].reshape(shape))
        return Step(session, results, start, parts)
