"""Evaluates a lowering with NumPy, for the operators that PyTorch has only for GPUs, and ours."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Value
from anygpu.runtime.program import NumpyProgram
from anygpu.torch.dtypes import THEIRS, ours
from anygpu.torch.eager.operator import LoweredOperator
from anygpu.torch.lowerings.registry import LOWERINGS
from anygpu.torch.schemas import Operator
from anygpu.torch.tracing.trace import CallTrace


def is_needed(op: Operator) -> bool:
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
    return op in LOWERINGS and not has_kernel


def _array(x: Tensor) -> Array:
    """By way of bytes, since `Tensor.numpy` refuses bfloat16."""
    data = x.new_empty(x.numel())
    data.view(x.shape).copy_(x.detach())
    return data.view(torch.uint8).numpy().view(ours(x.dtype)).reshape(x.shape)


def _tensor(array: Array, value: Value, order: tuple[int, ...]) -> Tensor:
    x = torch.empty_permuted(array.shape, order, dtype=THEIRS[value.dtype], device="cpu")
    stored = x.permute(order).view(-1).view(torch.uint8).numpy().view(value.dtype)
    stored[...] = np.ravel(array.transpose(order))
    return x


def evaluate(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """It takes and returns tensors of the CPU, and writes to none."""
    trace, inputs = CallTrace(), dict[str, Array]()

    def traced(x: Tensor) -> Value:
        inputs[name := f"in{len(inputs)}"] = array = _array(x)
        return trace.input(name, array.shape, array.dtype)

    operator = LoweredOperator(op, LOWERINGS[op])
    values, named = tree_map_only(Tensor, traced, (list(args), kwargs))
    results, _, finish = operator.lower(trace, values, named, operator.expected(args, kwargs))
    outputs = {f"out{i}": x for i, (x, _) in enumerate(results)}
    arrays = NumpyProgram(trace, outputs, {}).run(inputs)
    pairs = zip(outputs, results, strict=True)
    return finish([_tensor(np.asarray(arrays[name]), *result) for name, result in pairs], args)
