"""Makes PyTorch's spare device type ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from anygpu.errors import UnsupportedError
from anygpu.torch import integrations
from anygpu.torch.eager import (
    attention,
    autocast,
    dispatch,
    foreach,
    library,
    linear,
    optimisers,
    recurrent,
    transformer,
)
from anygpu.torch.eager import fourier as fourier  # which add operators
from anygpu.torch.eager import triangular as triangular
from anygpu.torch.eager import vision as vision
from anygpu.torch.eager.decompose import any_operator
from anygpu.torch.patches import (
    accelerator,
    classes,
    data_parallel,
    guard,
    pinning,
    profiler,
    storages,
)
from anygpu.torch.runtime import context, module
from anygpu.torch.schemas import Operator

aten = torch.ops.aten
_libraries: list[torch.library.Library] = []  # whose kernels last only as long as they do


def _can_share_a_parameter(a: Tensor, b: Tensor) -> bool:
    """Unless `.data` can cross to the CPU, `Module.to` makes new parameters and unties weights."""
    return all(
        type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        and x.layout == torch.strided
        and not x.is_quantized
        and x.device.type in ("cpu", context.NAME)
        for x in (a, b)
    )


def _checking_device(op: Operator, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch passes on any index, and the tensor would land on the one device that there is."""
    if not any(x.name == "device" and x.kwarg_only for x in op._schema.arguments):
        return kernel

    def checked(*args: Any, **kwargs: Any) -> Any:
        if (device := kwargs.get("device")) and device.index and device.type == context.NAME:
            context.check_index(device.index)
        return kernel(*args, **kwargs)

    return checked


def _register_collectives() -> None:
    from anygpu.torch.eager import distributed  # which needs a PyTorch that was built with them

    _libraries.append(torch.library.Library("c10d", "IMPL"))
    distributed.install(_libraries[-1])


def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone" or hasattr(torch, taken):
        raise UnsupportedError(f"PyTorch has room for one added device, and {taken!r} has taken it")
    _setup_privateuseone_for_python_backend(context.NAME, module, device_guard=guard.Guard())
    ops, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([ops, everything])

    known = dispatch.kernels()
    for op, kernel in (known | foreach.kernels(known) | optimisers.kernels(known)).items():
        owner = ops if op.namespace == "aten" else library.LIBRARY
        owner.impl(op, _checking_device(op, kernel), "PrivateUse1")
    everything.fallback(any_operator, "PrivateUse1")
    for op, kernel in (dict(autocast.kernels()) | {linear.LINEAR: linear.under_autocast}).items():
        ops.impl(op, kernel, "AutocastPrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        ops.impl("_has_compatible_shallow_copy_type", _can_share_a_parameter, key)
        ops.impl("scaled_dot_product_attention", attention.scaled_dot_product_attention, key)
        ops.impl(linear.LINEAR, linear.linear, key)
        for op, kernel in recurrent.kernels().items():
            ops.impl(op, kernel, key)
    # These would resolve a lazy sign by a copy, which is the very operator.
    for key in ("Conjugate", "Negative"):
        ops.impl("_copy_from", torch.library.fallthrough_kernel, key)
    ops.impl("_nested_tensor_from_mask", transformer.nested_from_mask, "PrivateUse1")
    pinning.install(ops)
    # With one stream, memory is never reused ahead of the work that reads it.
    ops.impl("record_stream", lambda x, stream: None, "PrivateUse1")
    guard.install()
    storages.install()
    classes.install()
    accelerator.install()
    data_parallel.install()
    profiler.install()
    if torch.distributed.is_available():
        _register_collectives()
    integrations.install()
