"""ONNX's backend interface. The module is itself a backend, as ONNX's test runner expects.

    prepared = anygpu.onnx.backend.prepare(model, "vulkan", fallback=False)
    outputs = prepared.run([array])

A device is anything that `Session` takes, or ONNX's "CPU". Further keywords go to `Session`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from anygpu.errors import Error, InputError
from anygpu.onnx.model import Model
from anygpu.onnx.support import is_implemented
from anygpu.runtime.device import choice
from anygpu.runtime.device.device import Device
from anygpu.session.session import Session

# ONNX's test runner passes its tolerances along with the backend's own options.
_TEST_OPTIONS = ("rtol", "atol")


def _spelled(device: str) -> str:
    return device.lower() if device.startswith(("CPU", "CUDA")) else device


class Prepared(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        self._results = base.namedtupledict("Outputs", [x.name for x in session.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is one array, a list in the model's order, or a dict by name."""
        if not isinstance(inputs, Mapping):
            names = [x.name for x in self.session.inputs]
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise InputError(f"the model's inputs are {names}, but {len(given)} were given")
            inputs = dict(zip(names, given, strict=True))
        outputs = self.session.run(inputs)
        return self._results(*(outputs[x.name] for x in self.session.outputs))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "auto", **kwargs: Any) -> bool:
        """With `fallback=False`, whether every operator is known. Types show only in a run."""
        if kwargs.get("fallback", True):
            return True
        return all(map(is_implemented, Model(model).ir.graph.all_nodes()))

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto, device: str | Device = "auto", **kwargs: Any
    ) -> Prepared:
        options = {name: value for name, value in kwargs.items() if name not in _TEST_OPTIONS}
        spec = _spelled(device) if isinstance(device, str) else device
        return Prepared(Session(model, spec, **options))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str | Device = "auto", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str | Device = "auto",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` has an array for each input that the node names, or is a dict by name."""
        if not isinstance(inputs, Mapping):
            names = list(filter(None, node.input))
            if len(inputs) != len(names):
                raise InputError(f"the node's inputs are {names}, but {len(inputs)} were given")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = {node.domain: 1, "": onnx.defs.onnx_opset_version()}
        opsets[node.domain] = kwargs.pop("opset_version", opsets[node.domain])
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results),
            opset_imports=[helper.make_opsetid(*item) for item in opsets.items()],
        )
        return cls.run_model(model, arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            choice.choose(_spelled(device))
        except (Error, choice.NoGpu):
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
