"""Collectives on tensors of the device. They travel through the host, by the CPU's backend."""

import datetime
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from anygpu.torch import schemas
from anygpu.torch.runtime import context
from anygpu.torch.schemas import Operator

_OPERATORS = """
    allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ alltoall_ alltoall_base_
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_
    reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_
    send recv_ recv_any_source_ barrier monitored_barrier_
"""
_MOST_UNCLAIMED = 1024


class _Kept:
    """C++ holds only half of a `_HostCollective`, so the rest is kept until it is asked for."""

    unclaimed: dict["_HostCollective", None] = {}  # noqa: RUF012
    # Some callers wait, and then ask for the future.
    last_claimed: "_HostCollective | None" = None
    lock = threading.Lock()


class _HostCollective(dist.Work):
    """A collective on the host, whose results go to the device once someone has seen it end."""

    def __init__(self, work: dist.Work, results: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._work, self._pending = work, results
        self._targets = [target for target, _ in results]
        self._lock = threading.Lock()
        with _Kept.lock:
            _Kept.unclaimed[self] = None
            if len(_Kept.unclaimed) > _MOST_UNCLAIMED:
                _Kept.unclaimed = {x: None for x in _Kept.unclaimed if not x._work.is_completed()}

    def _claim(self) -> None:
        with _Kept.lock:
            _Kept.unclaimed.pop(self, None)
            _Kept.last_claimed = self

    def _deliver(self) -> list[Tensor]:
        with self._lock:
            for target, host in self._pending:
                # Like any collective, this is no event for autograd. It may run on gloo's thread.
                with torch.inference_mode(target.is_inference()), torch.no_grad():
                    target.data.copy_(host)
            self._pending = []
        return self._targets

    def wait(self, timeout: datetime.timedelta = datetime.timedelta(0)) -> bool:
        self._claim()
        has_ended = self._work.wait(timeout)
        if has_ended:
            self._deliver()
        return has_ended

    def is_completed(self) -> bool:
        return self._work.is_completed() and self.wait()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        def deliver(ended: torch.futures.Future[Any]) -> list[Tensor]:
            ended.value()  # which raises a failure
            return self._deliver()

        self._claim()
        return self._work.get_future().then(deliver)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._targets

    def _source_rank(self) -> int:
        return self._work._source_rank()


def _collective(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """The schemas mark no writes, but the names of the arguments are regular."""
    results: list[tuple[Tensor, Tensor]] = []
    kind = op.overloadpacket.__name__

    def staged(name: str, x: Tensor) -> Tensor:
        is_read = not (name.startswith("output") or kind.startswith("recv"))
        is_written = name.startswith("output") or (name == "tensors" and kind != "send")
        host = torch.empty(x.shape, dtype=x.dtype, device="cpu")
        if is_read:
            host.copy_(x.detach())
        if is_written:
            results.append((x, host))
        return host

    given = schemas.named(op, args, kwargs)
    on_host = {
        name: tree_map_only(Tensor, functools.partial(staged, name), x) for name, x in given.items()
    }
    returned = op(**on_host)
    *tensors, work = returned if isinstance(returned, tuple) else (returned,)
    if work is None:
        return None
    boxed = _HostCollective(dist.Work.unbox(work), results).boxed()
    return (args[0], boxed) if tensors else boxed


class _UsageOnHost(TorchDispatchMode):
    """Keeps DistributedDataParallel's map of the parameters that were used, in int32, on the CPU.

    It would fill one on the device from pinned memory, which only C++ can provide.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = getattr(kwargs.get("device"), "type", None) == context.NAME
        if is_ours and kwargs.get("dtype") == torch.int32:
            kwargs = kwargs | {"device": torch.device("cpu")}
        return op(*args, **kwargs)


def _with_usage_on_host(method: Callable[..., None]) -> Callable[..., None]:
    def wrapper(*args: Any, **kwargs: Any) -> None:
        if not context.is_open():
            return method(*args, **kwargs)
        with _UsageOnHost():  # type: ignore[no-untyped-call]
            return method(*args, **kwargs)

    return wrapper


def _with_cpu_backend(method: Callable[..., None]) -> Callable[..., None]:
    """A group that names no backend would otherwise have one only for the accelerator."""

    def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
        method(config, *args, **kwargs)
        if context.NAME in config.device_backend_map:
            config.device_backend_map.setdefault("cpu", config.device_backend_map[context.NAME])

    return wrapper


def install(library: torch.library.Library) -> None:
    with warnings.catch_warnings(action="ignore"):  # that PyTorch's own kernels are replaced
        for name in _OPERATORS.split():
            op = getattr(torch.ops.c10d, name).default
            library.impl(op, functools.partial(_collective, op), "PrivateUse1")
    dist.Backend.backend_capability["gloo"].append(context.NAME)
    dist.Backend.default_device_backend_map[context.NAME] = "gloo"
    for kind, name, wrap in (
        (dist.distributed_c10d.BackendConfig, "__init__", _with_cpu_backend),
        (torch._C._distributed_c10d.Reducer, "__init__", _with_usage_on_host),
        (torch._C._distributed_c10d.Reducer, "_set_static_graph", _with_usage_on_host),
    ):
        setattr(kind, name, wrap(getattr(kind, name)))
