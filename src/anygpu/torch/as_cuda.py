"""Has the device stand in for CUDA, for `anygpu exec --all`.

Whatever names CUDA gets our device. Tensors say where they really are, but for `is_cuda`.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.jit import _builtins
from torch.utils import _device

from anygpu.errors import UnsupportedError
from anygpu.torch.patches.wrapping import around
from anygpu.torch.runtime import context, memory, module
from anygpu.torch.runtime.random import KEYS

aten = torch.ops.aten

_LIBRARY = torch.library.Library("aten", "IMPL")
_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(("_lazy_init", "init", "ipc_collect", "reset_accumulated_memory_stats")),
    **dict.fromkeys(("set_per_process_memory_fraction", "set_sync_debug_mode")),
    **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), 0),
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


def _refusing(name: str) -> type:
    """A class, since libraries name these in annotations, and derive from them."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"torch.cuda.{name} needs real CUDA, and anygpu only stands in")

    return type(name, (), {"__new__": refuse})


def _device_of(given: Any) -> Any:
    return context.NAME if given is None else _ours(given)


def _cuda(x: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return x.to(_device_of(device), **options)


class _LegacyType(type):
    """Such as `torch.cuda.FloatTensor`."""

    on_cpu: Any
    dtype: torch.dtype
    default: ClassVar["_LegacyType | None"] = None

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.on_cpu(*args).to(context.NAME)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and memory.is_ours(x) and x.dtype == cls.dtype


def _legacy_type(name: str) -> _LegacyType:
    on_cpu = getattr(torch, name)
    return _LegacyType(name, (), {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True})


def _as_legacy_type(given: object) -> _LegacyType | None:
    if isinstance(given, str) and given.startswith(("torch.cuda.", f"torch.{context.NAME}.")):
        given = getattr(torch.cuda, given.rpartition(".")[2], None)
    return given if isinstance(given, _LegacyType) else None


def _type(usual: Callable[..., Any], x: Tensor, dtype: Any = None, *args: Any, **named: Any) -> Any:
    ours = _as_legacy_type(dtype)
    return x.to(context.NAME, ours.dtype) if ours else usual(x, dtype, *args, **named)


def _new_tensor(cls: type[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    x = torch._C.TensorBase.__new__(cls, *args, **kwargs)
    is_default = cls is Tensor and _LegacyType.default and not kwargs.get("device")
    return x.to(context.NAME) if is_default else x


def _set_default_type(usual: Callable[[Any], None], given: Any) -> None:
    """Unlike a default device, it also places what `torch.Tensor(...)` makes."""
    ours = _as_legacy_type(given)
    usual(ours.on_cpu if ours else given)
    if ours or _LegacyType.default:
        torch.set_default_device(context.NAME if ours else None)
        Tensor.__new__ = staticmethod(_new_tensor)  # type: ignore[method-assign, assignment]
    _LegacyType.default = ours


def _no_cuda_array(_: Tensor) -> NoReturn:
    raise AttributeError("__cuda_array_interface__ needs real CUDA, and this has no address")


def _install_factories() -> None:
    """All but a few end in `empty`, so a tensor that is made for CUDA lies on ours."""

    def make(kernel: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        context.check_index(options["device"].index)
        return kernel(*args, **options)

    torch._C._ensureCUDADeviceGuardSet()
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        _LIBRARY.impl(aten.empty.memory_format, functools.partial(make, memory.empty), "CUDA")
        _LIBRARY.impl("empty_strided", functools.partial(make, memory.empty_strided), "CUDA")
        for op in (aten.tril_indices.default, aten.triu_indices.default):
            _LIBRARY.impl(op, functools.partial(_renaming, op), "CUDA")
    # Default devices and TorchScript know functions by their identity, and list them on first use.
    _device._device_constructors()
    _builtins._get_builtin_table()
    for name in ("tensor", "as_tensor", "asarray"):
        around(torch, name, _renaming)
        _builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    around(_device.DeviceContext, "__init__", _renaming)
    around(FakeTensor, "__new__", _renaming)  # which stand for tensors while compilers trace


def _install_tensors() -> None:
    around(Tensor, "to", _renaming)
    around(Tensor, "type", _type)
    around(torch, "set_default_tensor_type", _set_default_type)
    around(torch, "get_device_module", _renaming)
    if hasattr(torch.jit, "load"):  # which PyTorch 2.16 has dropped
        around(torch.jit, "load", _renaming)
    changes: Any = Tensor
    changes.cuda, changes.is_cuda = _cuda, property(memory.is_ours)
    changes.__cuda_array_interface__ = property(_no_cuda_array)
    changes = torch.UntypedStorage
    changes.cuda = lambda x, device=None, *_, **__: x.to(device=torch.device(_device_of(device)))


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
    ours |= {x: _refusing(x) for x in _NEED_CUDA}
    ours |= {x: _legacy_type(x) for x in names if x.endswith("Tensor") and hasattr(torch, x)}
    ours["get_device_capability"] = lambda device=None: module.get_device_properties(device)[-2:]
    ours["memory_summary"] = lambda device=None, abbreviated=False: f"{module.memory_stats(device)}"
    ours["default_generators"] = (KEYS,)
    for each in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        vars(each).update({name: x for name, x in ours.items() if name in vars(each)})
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *_: 0)
    vars(torch.cuda.nvtx)["range"] = _nvtx_range
    # bitsandbytes looks this up as it is imported, if there is CUDA.
    vars(torch._C)["_cuda_getCurrentRawStream"] = _refusing("Stream.cuda_stream")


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
    _install_factories()
    _install_tensors()
    _install_module()
    _install_autocast()
    _install_distributed()
