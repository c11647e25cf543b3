"""Where PyTorch's tensors meet the rest of anygpu: sessions, programs and the user's kernels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from anygpu.compiler.passes.orders import row_major
from anygpu.errors import InputError
from anygpu.ir.graph import Value
from anygpu.ir.interpret import interpret
from anygpu.kernels.custom.kernel import Kernel
from anygpu.lru import LruCache
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory import tensor
from anygpu.runtime.memory.pool import Lease
from anygpu.torch.dtypes import THEIRS, ours
from anygpu.torch.runtime import context, memory
from anygpu.torch.tracing.routine import Compiled, Routine
from anygpu.torch.tracing.trace import CallTrace, Layout

_routines: LruCache[Routine] = LruCache(256)


def device() -> Device:
    """The device that the tensors are on, for a `Session` or a program that is to share them."""
    return context.current().device


def _check(x: object) -> None:
    if not isinstance(x, Tensor) or not memory.is_ours(x):
        found = f"one on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"expected a torch.Tensor on the anygpu device, but got {found}")


def from_torch(x: Tensor) -> tensor.Tensor:
    """The same memory as an `anygpu.Tensor`. Each side sees what the other has written so far."""
    _check(x)
    if x.is_neg():
        raise InputError("the tensor is a negated view; use its resolve_neg()")
    here, (buffer, first, _) = context.current(), memory.range_of(x)
    dtype = ours(x.dtype)
    here.pool.disown(memory.lease_of(x))
    here.stream.flush()
    return tensor.Tensor(here.queue, buffer, "device", dtype, tuple(x.shape), x.stride(), first)


def to_torch(x: tensor.Tensor) -> Tensor:
    """The same memory as a `torch.Tensor`. Each side sees what the other has written so far."""
    if not isinstance(x, tensor.Tensor):
        raise InputError(f"expected an anygpu.Tensor, but got {type(x).__name__}")
    if x._queue is not context.current().queue:
        raise InputError(f"{x} is not on {device()}, where PyTorch's tensors are")
    if x.memory != "device" or x._stored != x.dtype:
        raise InputError(f"{x} must lie in device memory, in its own type")
    buffer, start, size = x._span()
    storage = memory.storage_on(Lease(buffer, start), size)
    return memory.tensor_on(storage, THEIRS[x.dtype], x.shape, x.strides, x._offset)


def _by_definition(
    trace: CallTrace, results: Sequence[Value], inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """With no GPU, the kernel's NumPy definition runs."""
    given = {x: from_torch(y).numpy() for x, y in zip(trace.tensors, inputs, strict=True)}
    return tuple(to_torch(device().tensor(x)) for x in interpret(results, given, {}))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def launch(
    kernel: Kernel,
    *inputs: Tensor,
    outputs: Sequence[tuple[Sequence[int], torch.dtype]],
    groups: Sequence[int],
    parameters: Mapping[str, float] | None = None,
    zeroed: bool = False,
) -> tuple[Tensor, ...]:
    """Run `kernel` on tensors with any strides. The arguments are those of calling a `Kernel`.

    Autograd does not see it: wrap it in a `torch.autograd.Function`.
    """
    for x in inputs:
        _check(x)
    inputs, parameters = tuple(x.resolve_neg() for x in inputs), dict(parameters or {})
    made = tuple((tuple(shape), dtype) for shape, dtype in outputs)
    given = tuple((x.dtype, x.shape, x.stride(), memory.misalignment(x)) for x in inputs)
    key = (kernel, given, made, tuple(groups), tuple(parameters.items()), zeroed)
    if (routine := _routines.get(key)) is None:
        trace, layouts = CallTrace(), [Layout.of(x) for x in inputs]
        results = kernel(
            *(trace.tensor(layout, x.shape) for layout, x in zip(layouts, inputs, strict=True)),
            outputs=[(shape, ours(dtype)) for shape, dtype in made],
            groups=groups,
            parameters=dict(parameters),
            zeroed=zeroed,
        )
        if context.current().queue is None:
            return _by_definition(trace, results, inputs)
        compiled = Compiled(trace, [(x, row_major(x.rank)) for x in results], specialised=False)
        routine = _routines.put(key, Routine(compiled, layouts, {}))
    return tuple(routine(inputs, ()))
