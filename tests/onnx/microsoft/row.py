"""A node of the domain com.microsoft, and what it is compared with."""

import copy

import numpy as np
import onnx
import onnxruntime

from tests.onnx.cases import Case, Fixed

VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
NEW = 1, 32  # for the rows that 1.30 cannot judge


def plain(op, *inputs, **settings):
    """What ONNX Runtime gives for one node."""
    case = Case(op, *inputs, **settings)
    return case.expected(*case.build())


class Row(Case):
    """ONNX Runtime's CPU provider is the reference, from its version `since` on.

    Where it has no kernel, or a broken one, `like` takes the inputs and attributes, and gives
    the outputs. `specified` cuts the outputs down to the parts that the schema defines.
    """

    def __init__(self, op, *inputs, like=None, since=(1, 30), specified=list, **settings):
        super().__init__(f"com.microsoft.{op}", *inputs, **settings)
        self.like, self.since, self.specified = like, since, specified

    def build(self):
        model, feeds = super().build()
        if self.op == "MultiHeadAttention":  # ONNX Runtime cannot infer the type of its scores
            for output in model.graph.output:
                output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return model, feeds

    def expected(self, model, feeds):
        if self.like is None:
            return self.specified(super().expected(model, feeds))
        arrays = [x.array if isinstance(x, Fixed) else x for x in self.inputs]
        return [np.asarray(x) for x in self.like(*arrays, **self.attributes)]

    def actual(self, session, feeds):
        return self.specified(super().actual(session, feeds))

    def without(self, attribute):
        other = copy.copy(self)
        other.attributes = {name: x for name, x in self.attributes.items() if name != attribute}
        return other
