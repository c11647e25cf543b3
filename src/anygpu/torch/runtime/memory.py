"""Plain tensors whose storage carries a lease of device memory.

PyTorch has no allocator for a device that is written in Python. So a storage gets an address that
is unique but leads nowhere, and views come from PyTorch's CPU kernels, which touch only metadata.

Code that finds memory calls `size()`. A subclass may override `shape`: a lazy parameter's raises,
and a packed weight's may be that of the unpacked one.
"""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from anygpu.backends.base import Span
from anygpu.errors import DeviceError
from anygpu.runtime.memory.pool import Lease
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT
from anygpu.torch.runtime import context

T = TypeVar("T")

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DEVICE = torch.device("privateuseone", 0)  # the name before ours is registered
DEVICES = frozenset({_DEVICE, torch.device(_DEVICE.type)})  # quicker than asking for the type
_ADDRESS_STEP = 512
_MOST_REMEMBERED = 4096


class TensorSpec(NamedTuple):
    """What a new tensor is to be like."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int  # bytes


class _Addresses:
    """No processor maps these, so code that follows one stops, and reads nothing wrong."""

    next = 1 << 62
    lock = threading.Lock()


def on_metadata(op: Any) -> Callable[..., Any]:
    """The CPU's kernel of an operator that reads no element."""
    call = torch.library.get_kernel(op, "CPU").call_boxed
    return lambda *args, **kwargs: call(_CPU, *args, **kwargs)


_set = torch.library.get_kernel(aten.set_.source_Storage_storage_offset, "CPU").call_boxed
_empty_tensor = torch._C._acc.create_empty_tensor
_storage_at = torch._C._construct_storage_from_data_pointer


def is_ours(x: Tensor | torch.UntypedStorage) -> bool:
    return x.device in DEVICES


def with_true_shapes(tree: T) -> T:
    """The same, with a plain alias of each tensor whose class overrides `shape`."""

    def overrides(x: object) -> bool:
        return isinstance(x, Tensor) and type(x).shape is not Tensor.shape

    return tree_map_only(overrides, lambda x: Tensor.as_subclass(x, Tensor), tree)  # type: ignore[no-any-return]


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def storage_on(lease: Lease, size: int) -> torch.UntypedStorage:
    with _Addresses.lock:
        address = _Addresses.next
        _Addresses.next = address + (size | _ADDRESS_STEP - 1) + 1
    storage: Any = _storage_at(address, _DEVICE, size)
    storage.lease = lease
    return storage  # type: ignore[no-any-return]


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> Tensor:
    result = _empty_tensor((), dtype)
    _set(_CPU, result, storage, offset, shape, strides)
    return result


def new_tensor(lease: Lease, spec: TensorSpec) -> Tensor:
    dtype, shape, strides, size = spec
    return tensor_on(storage_on(lease, size), dtype, shape, strides)


def allocate(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    size = reach(shape, strides) * dtype.itemsize
    return tensor_on(storage_on(context.current().pool.lease(size), size), dtype, shape, strides)


def lease_of(x: Tensor) -> Lease:
    try:
        return x.untyped_storage().lease  # type: ignore[attr-defined, no-any-return]
    except AttributeError:
        raise DeviceError(
            f"the storage of this tensor on {x.device} was not made by anygpu, and has no memory"
        ) from None


def range_of(x: Tensor) -> Span:
    """From the first element to the end of the last."""
    lease, itemsize = lease_of(x), x.element_size()
    first = lease.start + int(x.storage_offset()) * itemsize
    return Span(lease.buffer, first, reach(x.size(), x.stride()) * itemsize)


def misalignment(x: Tensor) -> int:
    """The bytes between the boundary that a kernel is given and the first element."""
    return int(x.storage_offset()) * x.element_size() % TENSOR_ALIGNMENT


def is_dense(x: Tensor) -> bool:
    """Whether its elements fill their range, in any order."""
    return x.is_contiguous() or torch._prims_common.is_non_overlapping_and_dense_or_false(x)


def as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return tensor_on(storage, torch.uint8, (storage.nbytes(),), (1,))


def resize_(
    x: Tensor, shape: Sequence[int], memory_format: torch.memory_format | None = None
) -> Tensor:
    if tuple(shape) == x.size() and memory_format is None:
        return x
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    storage, offset = x.untyped_storage(), int(x.storage_offset())
    size = (offset + reach(shape, strides)) * x.element_size() if 0 not in shape else 0
    if size > storage.nbytes():
        # Such a storage cannot grow. A new one takes its place, and its views follow the lease.
        lease, here = lease_of(x), context.current()
        old = Span(lease.buffer, lease.start, storage.nbytes())
        here.pool.replace(lease, size)
        here.stream.copy(old, Span(lease.buffer, 0, old.size))
        storage = storage_on(lease, size)
    _set(_CPU, x, storage, offset, shape, strides)
    return x


@functools.lru_cache(_MOST_REMEMBERED)
def _spec(make: Callable[..., Tensor], *sizes: tuple[int, ...], **options: Any) -> TensorSpec:
    """PyTorch checks the arguments."""
    like = make(*sizes, **options, device="meta")
    shape, strides = tuple(like.shape), like.stride()
    return TensorSpec(like.dtype, shape, strides, reach(shape, strides) * like.itemsize)


def empty(
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    spec = _spec(torch.empty, tuple(shape), dtype=dtype, memory_format=memory_format)
    return new_tensor(context.current().pool.lease(spec.size), spec)


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None, **_: object
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    spec = _spec(torch.empty_strided, tuple(shape), tuple(strides), dtype=dtype)
    return new_tensor(context.current().pool.lease(spec.size), spec)
