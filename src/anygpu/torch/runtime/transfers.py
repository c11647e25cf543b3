"""Copies to, from and within the device."""

import torch
from torch import Tensor

from anygpu.backends.base import Feature
from anygpu.ir.dtypes import Array
from anygpu.runtime.memory.tensor import meet
from anygpu.torch.dtypes import OURS
from anygpu.torch.runtime import context, memory

aten = torch.ops.aten


def _bytes(host: Tensor) -> Array:
    """The range of a CPU tensor, with no copy."""
    size = host.element_size()
    length, first = memory.reach(host.size(), host.stride()) * size, host.storage_offset() * size
    flat = torch.empty(0, dtype=torch.uint8, device="cpu")
    return flat.set_(host.untyped_storage(), first if length else 0, (length,), (1,)).numpy()


def to_host(x: Tensor) -> Tensor:
    """A CPU tensor with the same strides, and a copy of all that lies between the elements."""
    data = context.current().stream.download(memory.range_of(x))
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    host.set_(torch.from_numpy(data).untyped_storage(), 0, x.size(), x.stride())
    torch._C._set_conj(host, x.is_conj())
    torch._C._set_neg(host, x.is_neg())
    return host


def write_back(host: Tensor, x: Tensor) -> None:
    """The reverse of `to_host`."""
    context.current().stream.upload(_bytes(host), memory.range_of(x))


def to_device(host: Tensor) -> Tensor:
    host = host.resolve_conj().resolve_neg()
    host = host if memory.is_dense(host) else host.contiguous()
    write_back(host, x := memory.allocate(host.dtype, host.size(), host.stride()))
    return x


def is_plain(x: Tensor) -> bool:
    """Whether kernels can read its elements as they lie."""
    return x.dtype in OURS and not x.is_neg()


def same_bytes(target: Tensor, source: Tensor) -> bool:
    """Whether copying the one range to the other copies the tensor."""
    return (
        (target.dtype, target.size(), target.stride())
        == (source.dtype, source.size(), source.stride())
        and (target.is_conj(), target.is_neg()) == (source.is_conj(), source.is_neg())
        and memory.is_dense(target)
    )


def copy_bytes(target: Tensor, source: Tensor) -> bool:
    """Copy on the device without a kernel, if that is possible."""
    ranges = memory.range_of(source), memory.range_of(target)
    possible = same_bytes(target, source) and not meet(*ranges)
    if possible:
        context.current().stream.copy(*ranges)
    return possible


def _has_kernels(x: Tensor) -> bool:
    capabilities = context.current().device.capabilities
    if capabilities is None or not is_plain(x):
        return False
    return x.dtype != torch.float64 or Feature.FLOAT64 in capabilities.features


def upload(target: Tensor, source: Tensor) -> None:
    if same_bytes(target, source):
        write_back(source, target)
    elif not memory.is_dense(target) and _has_kernels(target):
        target.copy_(to_device(source.to(target.dtype)))
    else:
        if memory.is_dense(target) and not (target.is_conj() or target.is_neg()):
            host = torch.empty_strided(
                target.size(), target.stride(), dtype=target.dtype, device="cpu"
            )
        else:
            host = to_host(target)
        write_back(host.copy_(source), target)


def download(target: Tensor, source: Tensor) -> None:
    is_sparse = memory.reach(source.size(), source.stride()) > 2 * source.numel()
    target.copy_(to_host(source.clone() if is_sparse and _has_kernels(source) else source))


def item(x: Tensor) -> object:
    if is_plain(x) and x.numel() == 1:
        return context.current().stream.download(memory.range_of(x)).view(OURS[x.dtype]).item()
    return aten._local_scalar_dense(to_host(x))
