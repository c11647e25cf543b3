"""A group of nodes that ONNX Runtime has fused into one, and that a `Session` runs."""

import ctypes

import onnx

from anygpu.errors import InputError
from anygpu.onnx.trace import as_array
from anygpu.ort import graphs, memory, values
from anygpu.ort.api import api
from anygpu.ort.options import Options
from anygpu.ort.tally import TALLY
from anygpu.runtime.device import Device
from anygpu.session.session import Session


class Group:
    def __init__(self, graph: int, fused: int, device: Device, options: Options) -> None:
        given, outputs = (api.get_all("Node", side, fused) for side in ("Inputs", "Outputs"))
        inputs = {n: x for n, x in enumerate(given) if x and not graphs.is_constant(x)}
        self._inputs = {graphs.name_of(value): number for number, value in inputs.items()}
        self._habits = {graphs.name_of(value): memory.Habit() for value in outputs}
        self._device, self._options = device, options
        self._model = graphs.model_of(graph, inputs.values(), outputs, graphs.opsets_of(graph))
        self._session = self._open(self._model)

    def _open(self, model: onnx.ModelProto) -> Session:
        _, precision, metacommands = self._options
        return Session(model, self._device, precision, metacommands=metacommands)

    def _read(self, value: int) -> memory.Data:
        """ONNX Runtime leaves what its CPU nodes computed in the host's memory."""
        located = values.locate(value)
        if memory.is_ours(located.address) or not values.is_on_host(value):
            return memory.read(located, self._device)
        return located.view()

    def compute(self, context: int) -> None:
        inputs = {
            name: self._read(api.get(api.KernelContext_GetInput, context, number))
            for name, number in self._inputs.items()
        }
        kept = {name: "tensor" for name, habit in self._habits.items() if not habit.on_host}
        try:
            results = self._session.run(inputs, outputs=kept or None)
        except InputError:
            if not self._forget_wrong_shapes(inputs):
                raise
            results = self._session.run(inputs, outputs=kept or None)

        for number, (name, habit) in enumerate(self._habits.items()):
            result = results[name]
            shape = (ctypes.c_int64 * len(result.shape))(*result.shape)
            value = api.get(api.KernelContext_GetOutput, context, number, shape, len(shape))
            if 0 in result.shape:
                continue
            address = api.get(api.GetTensorData, value)
            if memory.is_ours(address) or not values.is_on_host(value):
                memory.write(address, result, habit)
            else:
                values.locate(value).view()[...] = as_array(result)
        TALLY.runs += 1
        TALLY.dispatches += sum(map(len, self._session._log.dispatches))

    def _forget_wrong_shapes(self, inputs: dict[str, memory.Data]) -> bool:
        """The shapes within a model are hints, which exporters get wrong and nothing checks."""
        wrong = False
        for declared in self._model.graph.input:
            type, actual = declared.type.tensor_type, inputs[declared.name].shape
            stated = [x.dim_value if x.HasField("dim_value") else None for x in type.shape.dim]
            fits = len(stated) == len(actual) and all(
                size in (None, other) for size, other in zip(stated, actual, strict=True)
            )
            if type.HasField("shape") and not fits:
                type.ClearField("shape")
                wrong = True
        if wrong:
            self._session = self._open(self._model)
        return wrong
