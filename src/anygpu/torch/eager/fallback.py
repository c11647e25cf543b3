"""Runs what the GPU cannot on the CPU, and keeps count."""

import collections
import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from anygpu.errors import FallbackWarning, UnsupportedError
from anygpu.torch import schemas
from anygpu.torch.eager import reference
from anygpu.torch.runtime import context, memory, transfers
from anygpu.torch.runtime.random import KEYS

aten = torch.ops.aten

# These write to the running statistics, though their schemas do not say so.
_SECRET_WRITES = {
    aten.native_batch_norm: ("running_mean", "running_var"),
    aten.batch_norm_update_stats: ("running_mean", "running_var"),
}
# These take their indices from either device.
_INDEXING = (aten.index, aten._index_put_impl_, aten._index_put_impl)


class _FallbackLog:
    counts: collections.Counter[str] = collections.Counter()  # noqa: RUF012
    warned: set[str] = set()  # noqa: RUF012
    allowed = os.environ.get("ANYGPU_TORCH_FALLBACK", "1").strip() != "0"
    lock, drawing = threading.Lock(), threading.RLock()


def fallbacks(*, reset: bool = False) -> dict[str, int]:
    """The operators that have run on the CPU, and how often. `reset` then forgets them."""
    with _FallbackLog.lock:
        counts = dict(_FallbackLog.counts)
        if reset:
            _FallbackLog.counts.clear()
            _FallbackLog.warned.clear()
    return counts


def allow_fallback(allowed: bool) -> None:
    """With False, an operator that the GPU cannot run raises `UnsupportedError`."""
    _FallbackLog.allowed = bool(allowed)


def _note(name: str, reason: str) -> None:
    has_gpu = context.current().queue is not None
    reason = reason if has_gpu else "there is no GPU"
    if not _FallbackLog.allowed:
        raise UnsupportedError(f"{name} cannot run on the GPU: {reason}")
    with _FallbackLog.lock:
        _FallbackLog.counts[name] += 1
        is_first = name not in _FallbackLog.warned
        _FallbackLog.warned.add(name)
    if is_first and has_gpu:  # without one, opening the device has said so
        warnings.warn(f"{name} runs on the CPU: {reason}", FallbackWarning, stacklevel=2)


def check_devices(op: Any, arguments: object) -> None:
    """As on CUDA, only a CPU tensor with no axes may meet tensors of the device."""
    if op.overloadpacket in _INDEXING:
        return
    for x in tree_leaves(arguments):
        if isinstance(x, Tensor) and not memory.is_ours(x) and (x.dim() or not x.is_cpu):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} found at least two "
                f"devices, {context.torch_device()} and {x.device}!"
            )


@contextlib.contextmanager
def _seeded_by_device(op: Any) -> Iterator[None]:
    """A random operator follows the device's seed wherever it runs, and leaves the CPU's alone."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    with _FallbackLog.drawing:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(KEYS.draw(None))
        try:
            yield
        finally:
            torch.set_rng_state(state)


def on_cpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    if op.is_view:
        raise UnsupportedError(f"the view {op} is not supported on the anygpu device")
    check_devices(op, (args, kwargs))
    hosts: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def down(x: Any) -> Any:
        if isinstance(x, Tensor) and memory.is_ours(x):
            if id(x) not in hosts:
                host = transfers.to_host(x)
                hosts[id(x)] = host = host if host.numel() else host.clone()  # which can grow
                originals[id(host)] = x
            return hosts[id(x)]
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def up(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.layout != torch.strided or x.is_quantized:
            raise UnsupportedError(f"{op} gives a kind of tensor that the anygpu device lacks")
        return originals[id(x)] if id(x) in originals else transfers.to_device(x)

    host_args, host_kwargs = tree_map(down, (args, kwargs))
    run = functools.partial(reference.evaluate, op) if reference.is_needed(op) else op
    with _seeded_by_device(op):
        result = run(*host_args, **host_kwargs)
    _note(op._schema.name, reason)

    also = _SECRET_WRITES.get(op.overloadpacket, ())
    for x in schemas.written(op, args, kwargs, also):
        if (host := hosts.get(id(x))) is None:
            continue
        if host.shape != x.shape or host.stride() != x.stride():
            memory.resize_(x, host.shape)
            if host.shape != x.shape or memory.is_dense(host):
                x.as_strided_(host.shape, host.stride())
        transfers.upload(x, host)
    return tree_map(up, result)
