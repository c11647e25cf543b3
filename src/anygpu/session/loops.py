"""ONNX's Loop and Scan. The host counts the iterations, and the body runs on the device."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx_ir

from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir.dtypes import Array
from anygpu.limits import MOST_COUNTED_ITERATIONS, MOST_OPEN_ITERATIONS
from anygpu.onnx import iterations
from anygpu.onnx.description import tensor_info
from anygpu.onnx.tasks import describe
from anygpu.onnx.trace import as_array

Iterate = Callable[[Sequence[Any]], list[Any]]

# The product of the trip counts of the counted loops that are running.
_around = ContextVar[float]("around", default=1)

_SCAN_ATTRIBUTES = {
    "num_scan_inputs",
    *(f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions")),
}


def _stack(
    node: onnx_ir.Node, items: Sequence[Any], declared: onnx_ir.Value, axis: int = 0
) -> Array:
    try:
        if items:
            return np.stack([as_array(item) for item in items], axis)
        info = tensor_info(declared)
        shape = [size if isinstance(size, int) else 0 for size in info.shape or ()]
        return np.moveaxis(np.empty((0, *shape), info.dtype), 0, axis)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{describe(node)} cannot stack {declared.name!r}: {error}") from None


def _body(node: onnx_ir.Node, attributes: set[str]) -> onnx_ir.Graph:
    if unknown := node.attributes.keys() - attributes - {"body"}:
        raise UnsupportedError(
            f"{describe(node)}: the attributes {sorted(unknown)} are not implemented"
        )
    body = node.attributes.get_graph("body")
    if body is None:
        raise ModelError(f"{describe(node)} has no body")
    return body


def _check_outputs(node: onnx_ir.Node, count: int) -> None:
    if len(node.outputs) > count:
        raise ModelError(f"{describe(node)} has {len(node.outputs)} outputs, but its body {count}")


class Loop:
    def __init__(self, node: onnx_ir.Node) -> None:
        self._node, self.body = node, _body(node, set())
        self._states = len(self.body.inputs) - 2
        if self._states != max(len(node.inputs) - 2, 0) or len(self.body.outputs) <= self._states:
            raise ModelError(f"{describe(node)}: its body does not fit its inputs")
        _check_outputs(node, len(self.body.outputs) - 1)
        self.on_host = [self.body.outputs[0], *self.body.outputs[1 + self._states :]]
        self._counted = iterations.is_counted(self.body)

    def _only(self, what: str, data: Any, kinds: str) -> Any:
        array = as_array(data)
        if not isinstance(array, np.ndarray) or array.size != 1 or array.dtype.kind not in kinds:
            kind = "bool" if "b" in kinds else "integer"
            raise InputError(f"{describe(self._node)}: its {what} must be one {kind}")
        return array

    def run(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        limit, condition, *states = [*inputs, None, None][: 2 + self._states]
        count = math.inf if limit is None else self._only("trip count", limit, "iu").item()
        going = np.array(True) if condition is None else self._only("condition", condition, "biu")
        heeded = condition is not None or limit is None
        counted, around = self._counted or not heeded, _around.get()
        allowed: float = MOST_OPEN_ITERATIONS
        if counted:
            allowed = count if count * around <= MOST_COUNTED_ITERATIONS else 1
            around *= count if count <= MOST_COUNTED_ITERATIONS else 1

        rows, token = [], _around.set(around)
        try:
            for number in itertools.count():
                if number >= count or (heeded and not going.item()):
                    break
                if number >= allowed:
                    raise InputError(iterations.refusal(self._node, counted))
                going, *results = iterate([np.array(number, np.int64), going, *states])
                going, states = self._only("condition", going, "biu"), results[: self._states]
                rows.append(results[self._states :])
        finally:
            _around.reset(token)
        collected = enumerate(self.body.outputs[1 + self._states :])
        return [*states, *(_stack(self._node, [row[i] for row in rows], x) for i, x in collected)]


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
            or None in node.inputs[self._batched :]
            or len(self.body.outputs) < self._states
        ):
            raise ModelError(f"{describe(node)}: its body does not fit its inputs")
        _check_outputs(node, len(self.body.outputs))
        self.on_host = self.body.outputs[self._states :]

    def _setting(self, name: str, count: int) -> Sequence[int]:
        setting = self._node.attributes.get_ints(name) or [0] * count
        if len(setting) != count:
            raise ModelError(f"{describe(self._node)} needs {count} {name}, not {len(setting)}")
        return setting

    def run(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        return self._scan_each(inputs, iterate) if self._batched else self._scan(inputs, iterate)

    def _scan_each(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        """Opset 8 has a batch of sequences. The outputs of a short one are padded with zeros."""
        lengths, *batched = map(as_array, inputs)
        longest, batch = self._along(batched[-1], 1).shape[:2]
        if any(len(self._along(x, 0)) != batch for x in batched):
            raise InputError(f"{describe(self._node)}: its inputs differ in their batch sizes")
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
        return [
            _stack(self._node, [row[i] for row in rows], x) for i, x in enumerate(self.body.outputs)
        ]

    def _along(self, data: Any, axis: int) -> Array:
        array = np.asarray(as_array(data))
        if not -array.ndim <= axis < array.ndim:
            raise InputError(f"{describe(self._node)}: {list(array.shape)} has no axis {axis}")
        return np.moveaxis(array, axis, 0)

    def _scan(self, inputs: Sequence[Any], iterate: Iterate) -> list[Any]:
        states, count = inputs[: self._states], self._scanned
        directions = self._setting(
            "directions" if self._batched else "scan_input_directions", count
        )
        sources = zip(
            inputs[self._states :], self._setting("scan_input_axes", count), directions, strict=True
        )
        scanned = [self._along(x, axis)[:: -1 if back else 1] for x, axis, back in sources]
        if len({len(x) for x in scanned}) > 1:
            raise InputError(f"{describe(self._node)}: the inputs that it scans differ in length")
        if len(scanned[0]) > MOST_COUNTED_ITERATIONS:
            raise InputError(iterations.refusal(self._node, counted=True))

        rows = []
        for number in range(len(scanned[0])):
            results = iterate([*states, *(x[number, ...] for x in scanned)])
            states = results[: self._states]
            rows.append(results[self._states :])

        axes = self._setting("scan_output_axes", len(self.on_host))
        directions = self._setting("scan_output_directions", len(self.on_host))
        stacked = [
            _stack(
                self._node,
                [row[i] for row in rows][:: -1 if directions[i] else 1],
                declared,
                axes[i],
            )
            for i, declared in enumerate(self.on_host)
        ]
        return [*states, *stacked]


def loop_of(node: onnx_ir.Node, opset: int) -> Loop | Scan:
    return Loop(node) if node.op_type == "Loop" else Scan(node, opset)
