"""Has the device stand in for CUDA, for `anygpu exec --all`.

Whatever names CUDA gets our device. Tensors say where they really are, but for `is_cuda`.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from anygpu.errors import UnsupportedError
from anygpu.torch.patches.wrapping import around
from anygpu.torch.runtime import context, memory, module

aten = torch.ops.aten

_LIBRARY = torch.library.Library("aten", "IMPL")
_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(("_lazy_init", "init", "ipc_collect", "reset_accumulated_memory_stats")),
    **dict.fromkeys(("set_per_process_memory_fraction", "set_sync_debug_mode")),
    "is_current_stream_capturing": False,
    "is_bf16_supported": True,
    "is_tf32_supported": False,
    "get_arch_list": (),
}
_OLD_NAMES = {
    "reset_max_memory_allocated": module.reset_peak_memory_stats,
    "reset_max_memory_cached": module.reset_peak_memory_stats,
    "memory_cached": module.memory_reserved,
    "max_memory_cached": module.max_memory_reserved,
}
_NEED_CUDA = ("CUDAGraph", "graph", "make_graphed_callables", "cudart", "current_blas_handle")
_TAKE_A_TYPE = ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")


def _is_cuda(x: object) -> bool:
    return isinstance(x, str | torch.device) and str(x).partition(":")[0] == "cuda"


def _ours(x: Any) -> Any:
    """Ours in place of CUDA, in the same form."""
    if not _is_cuda(x):
        return x
    name = context.NAME + str(x).removeprefix("cuda")
    return name if isinstance(x, str) else torch.device(name)


def _renaming(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return usual(*map(_ours, args), **{name: _ours(x) for name, x in kwargs.items()})


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(f"torch.cuda.{name} needs real CUDA, and anygpu only stands in for it")


def _cuda(x: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return x.to(context.NAME if device is None else _ours(device), **options)


def _type(usual: Callable[..., Any], x: Tensor, dtype: Any = None, *args: Any, **named: Any) -> Any:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "full_name", "")
    if not name.startswith(("torch.cuda.", f"torch.{context.NAME}.")):
        return usual(x, dtype, *args, **named)
    return x.to(context.NAME, getattr(torch, name.rpartition(".")[2]).dtype)


def _legacy_type(name: str) -> Any:
    on_cpu = getattr(torch, name)

    def make(*args: Any, device: Any = None) -> Any:
        return on_cpu(*args).to(context.NAME)

    vars(make).update(full_name=f"torch.cuda.{name}", dtype=on_cpu.dtype)
    return make


def _install_tensors() -> None:
    """Every factory ends in one of these two, so a tensor that is made for CUDA lies on ours."""

    def make(kernel: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        context.check_index(options["device"].index)
        return kernel(*args, **options)

    torch._C._ensureCUDADeviceGuardSet()
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        _LIBRARY.impl(aten.empty.memory_format, functools.partial(make, memory.empty), "CUDA")
        _LIBRARY.impl("empty_strided", functools.partial(make, memory.empty_strided), "CUDA")
    around(Tensor, "to", _renaming)
    around(Tensor, "type", _type)
    for name in ("tensor", "as_tensor", "set_default_device", "get_device_module"):
        around(torch, name, _renaming)
    around(FakeTensor, "__new__", _renaming)  # which stand for tensors while compilers trace
    changes: Any = Tensor
    changes.cuda, changes.is_cuda = _cuda, property(memory.is_ours)


@contextlib.contextmanager
def _nvtx_range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _install_module() -> None:
    names = vars(torch.cuda)
    shared = {*names} & {x for x in vars(module) if not x.startswith("_")}
    ours: dict[str, Any] = {
        x: vars(module)[x] for x in shared if callable(vars(module)[x])
    } | _OLD_NAMES
    ours |= {x: lambda *_, answer=answer, **__: answer for x, answer in _ANSWERS.items()}
    ours |= {x: functools.partial(_refuse, x) for x in _NEED_CUDA}
    ours |= {x: _legacy_type(x) for x in names if x.endswith("Tensor") and hasattr(torch, x)}
    ours["get_device_capability"] = lambda device=None: module.get_device_properties(device)[-2:]
    ours["memory_summary"] = lambda device=None, abbreviated=False: f"{module.memory_stats(device)}"
    for each in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        vars(each).update({name: x for name, x in ours.items() if name in vars(each)})
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *_: 0)
    vars(torch.cuda.nvtx)["range"] = _nvtx_range


def _install_autocast() -> None:
    around(torch.amp.autocast, "__init__", _renaming)
    around(
        torch.amp.GradScaler,
        "__init__",
        lambda usual, scaler, device="cuda", *args, **named: usual(
            scaler, _ours(device), *args, **named
        ),
    )
    for name in _TAKE_A_TYPE:
        around(torch, name, lambda usual, kind="cuda", *args: usual(_ours(kind), *args))
    vars(torch)["get_autocast_gpu_dtype"] = lambda: torch.get_autocast_dtype(context.NAME)
    for name in ("custom_fwd", "custom_bwd"):
        around(torch.amp, name, _renaming)


def _without_nccl(usual: Callable[..., Any], backend: Any = None, *args: Any, **named: Any) -> Any:
    named.pop("device_id", None)
    return usual("gloo" if backend is None or "nccl" in backend else backend, *args, **named)


def _on_the_gpu(usual: Callable[..., None], wrapper: Any, *args: Any, **named: Any) -> None:
    usual(wrapper, *args, **named)
    if context.has_gpu():
        wrapper.module.to(context.NAME)


def _install_distributed() -> None:
    around(torch.nn.DataParallel, "__init__", _on_the_gpu)
    if torch.distributed.is_available():
        around(torch.distributed, "init_process_group", _without_nccl)


def install() -> None:
    """Without a GPU, programs go on finding no CUDA, and take their own way for that."""
    context.answer_to("cuda")
    _install_tensors()
    _install_module()
    _install_autocast()
    _install_distributed()
