"""ONNX's Loop and Scan. The host counts the iterations, and the body runs on the device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir

from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir.dtypes import Array
from anygpu.onnx.description import tensor_info
from anygpu.onnx.tasks import describe
from anygpu.onnx.trace import as_array

Iterate = Callable[[Sequence[Any]], list[Any]]

_SCAN_ATTRIBUTES = {
    "num_scan_inputs",
    *(f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions")),
}


def _stack(items: Sequence[Any], declared: onnx_ir.Value, axis: int = 0) -> Array:
    if items:
        return np.stack([as_array(item) for item in items], axis)
    info = tensor_info(declared)
    shape = [size if isinstance(size, int) else 0 for size in info.shape or ()]
    return np.moveaxis(np.empty((0, *shape), info.dtype), 0, axis)


def _body(node: onnx_ir.Node, attributes: set[str]) -> onnx_ir.Graph:
    if unknown := node.attributes.keys() - attributes - {"body"}:
        raise UnsupportedError(
            f"{describe(node)}: the attributes {sorted(unknown)} are not implemented"
        )
    body = node.attributes.get_graph("body")
    if body is None:
        raise ModelError(f"{describe(node)} has no body")
    return body


class Loop:
    def __init__(self, node: onnx_ir.Node) -> None:
        self.body = _body(node, set())
        self._states = len(self.body.inputs) - 2
        if self._states != max(len(node.inputs) - 2, 0) or len(self.body.outputs) <= self._states:
            raise ModelError(f"{describe(node)}: its body does not fit its inputs")
        self.on_host = [self.body.outputs[0], *self.body.outputs[1 + self._states :]]

    def run(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        limit, condition, *states = [*inputs, None, None][: 2 + self._states]
        counter = itertools.count() if limit is None else range(int(as_array(limit).item()))
        going = np.array(True) if condition is None else as_array(condition)
        rows = []
        for number in counter:
            if not going.item() and (condition is not None or limit is None):
                break
            going, *results = iterate([np.array(number, np.int64), going, *states])
            going, states = as_array(going), results[: self._states]
            rows.append(results[self._states :])
        collected = enumerate(self.body.outputs[1 + self._states :])
        return [*states, *(_stack([row[i] for row in rows], x) for i, x in collected)]


class Scan:
    def __init__(self, node: onnx_ir.Node, opset: int) -> None:
        self._node, self._batched = node, opset < 9
        self.body = _body(
            node, {"num_scan_inputs", "directions"} if self._batched else _SCAN_ATTRIBUTES
        )
        self._scanned = node.attributes.get_int("num_scan_inputs", 0)
        self._states = len(self.body.inputs) - self._scanned
        if (
            self._scanned < 1
            or self._states < 0
            or len(node.inputs) != len(self.body.inputs) + self._batched
        ):
            raise ModelError(f"{describe(node)}: its body does not fit its inputs")
        self.on_host = self.body.outputs[self._states :]

    def _setting(self, name: str, count: int) -> Sequence[int]:
        return self._node.attributes.get_ints(name) or [0] * count

    def run(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        return self._scan_each(inputs, iterate) if self._batched else self._scan(inputs, iterate)

    def _scan_each(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        """Opset 8 has a batch of sequences. The outputs of a short one are padded with zeros."""
        lengths, *batched = map(as_array, inputs)
        batch, longest = batched[-1].shape[:2]
        lengths = np.full(batch, longest) if lengths is None else lengths
        if lengths.shape != (batch,) or ((lengths < 0) | (lengths > longest)).any():
            raise InputError(
                f"{describe(self._node)}: the lengths {lengths.tolist()} do not fit "
                f"{batch} sequences of {longest} steps"
            )
        rows, count = [], self._states
        for i, length in enumerate(lengths):
            own = [*(x[i, ...] for x in batched[:count]), *(x[i, :length] for x in batched[count:])]
            results = self._scan(own, iterate)
            padding = (0, longest - length)
            padded = [np.pad(y, [padding] + [(0, 0)] * (y.ndim - 1)) for y in results[count:]]
            rows.append([*results[:count], *padded])
        return [_stack([row[i] for row in rows], x) for i, x in enumerate(self.body.outputs)]

    def _scan(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        states, count = inputs[: self._states], self._scanned
        directions = self._setting(
            "directions" if self._batched else "scan_input_directions", count
        )
        sources = zip(
            inputs[self._states :], self._setting("scan_input_axes", count), directions, strict=True
        )
        scanned = [
            np.moveaxis(as_array(x), axis, 0)[:: -1 if back else 1] for x, axis, back in sources
        ]
        if len({len(x) for x in scanned}) > 1:
            raise InputError(f"{describe(self._node)}: the inputs that it scans differ in length")

        rows = []
        for number in range(len(scanned[0])):
            results = iterate([*states, *(x[number, ...] for x in scanned)])
            states = results[: self._states]
            rows.append(results[self._states :])

        axes = self._setting("scan_output_axes", len(self.on_host))
        directions = self._setting("scan_output_directions", len(self.on_host))
        stacked = [
            _stack([row[i] for row in rows][:: -1 if directions[i] else 1], declared, axes[i])
            for i, declared in enumerate(self.on_host)
        ]
        return [*states, *stacked]


def loop_of(node: onnx_ir.Node, opset: int) -> Loop | Scan:
    return Loop(node) if node.op_type == "Loop" else Scan(node, opset)
