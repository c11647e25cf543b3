"""Reads ONNX's Loop and Scan into a module's steps, and names what is wrong with one."""

from collections.abc import Callable, Sequence

import onnx_ir

from anygpu.errors import ModelError, UnsupportedError
from anygpu.module.module import Block, Example, Key, Loop, Scan, Stacked
from anygpu.onnx import iterations
from anygpu.onnx.description import tensor_info
from anygpu.onnx.tasks import Task, describe

_SCAN_ATTRIBUTES = {
    "num_scan_inputs",
    *(f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions")),
}
_FIRST_WITHOUT_A_BATCH = 9  # the opset of Scan


def _body(node: onnx_ir.Node, attributes: set[str]) -> onnx_ir.Graph:
    if unknown := node.attributes.keys() - attributes - {"body"}:
        raise UnsupportedError(
            f"{describe(node)}: the attributes {sorted(unknown)} are not implemented"
        )
    body = node.attributes.get_graph("body")
    if body is None:
        raise ModelError(f"{describe(node)} has no body")
    return body


def _check(node: onnx_ir.Node, fits: bool, outputs: int) -> None:
    if not fits:
        raise ModelError(f"{describe(node)}: its body does not fit its inputs")
    if len(node.outputs) > outputs:
        raise ModelError(
            f"{describe(node)} has {len(node.outputs)} outputs, but its body {outputs}"
        )


def _setting(node: onnx_ir.Node, name: str, count: int) -> list[int]:
    setting = node.attributes.get_ints(name) or [0] * count
    if len(setting) != count:
        raise ModelError(f"{describe(node)} needs {count} {name}, not {len(setting)}")
    return list(setting)


def _stacked(declared: onnx_ir.Value, axis: int = 0, direction: int = 0) -> Stacked:
    info = tensor_info(declared)
    shape = tuple(size if isinstance(size, int) else 0 for size in info.shape or ())
    return Stacked(f"{declared.name}", Example(info.dtype, shape), axis, bool(direction))


def loop_of(
    task: Task, opset: int, key_of: Callable[[onnx_ir.Value], Key]
) -> tuple[Loop | Scan, onnx_ir.Graph, Sequence[onnx_ir.Value]]:
    """Also gives its body, and those of the body's outputs that the host reads."""
    node = task.node
    assert node is not None
    is_loop, is_batched = node.op_type == "Loop", opset < _FIRST_WITHOUT_A_BATCH
    attributes = {"num_scan_inputs", "directions"} if is_batched else _SCAN_ATTRIBUTES
    body = _body(node, set() if is_loop else attributes)
    common = (
        describe(node),
        [None if x is None else key_of(x) for x in node.inputs],
        [*map(key_of, task.writes)],
        [key_of(x) for x in task.reads if isinstance(x, onnx_ir.Value)],
        [*map(key_of, body.inputs)],
    )
    block = Block([*map(key_of, body.outputs)])
    if is_loop:
        states = len(body.inputs) - 2
        fits = states == max(len(node.inputs) - 2, 0) and len(body.outputs) > states
        _check(node, fits, len(body.outputs) - 1)
        collected = body.outputs[1 + states :]
        loop = Loop(
            *common, states, [*map(_stacked, collected)], block, iterations.is_counted(body)
        )
        return loop, body, [body.outputs[0], *collected]

    scanned = node.attributes.get_int("num_scan_inputs", 0)
    states = len(body.inputs) - scanned
    fits = (
        len(node.inputs) == len(body.inputs) + is_batched and None not in node.inputs[is_batched:]
    )
    _check(node, fits and scanned >= 1 and 0 <= states <= len(body.outputs), len(body.outputs))
    collected = body.outputs[states:]
    backwards = _setting(node, "directions" if is_batched else "scan_input_directions", scanned)
    axes = _setting(node, "scan_input_axes", scanned)
    stacking = (_setting(node, f"scan_output_{x}", len(collected)) for x in ("axes", "directions"))
    stacked = [*map(_stacked, collected, *stacking)]
    batched = [*map(_stacked, body.outputs)] if is_batched else None
    return (
        Scan(*common, states, stacked, block, axes, [*map(bool, backwards)], batched),
        body,
        collected,
    )
