"""Makes PyTorch's spare device type ours."""

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from anygpu.errors import UnsupportedError
from anygpu.torch import (
    attention,
    autocast,
    context,
    foreach,
    kernels,
    library,
    module,
    optimisers,
    storages,
)
from anygpu.torch.decompose import any_operator

aten = torch.ops.aten
_libraries: list[torch.library.Library] = []  # whose kernels last only as long as they do


def _can_share_a_parameter(a: Tensor, b: Tensor) -> bool:
    """Unless `.data` can cross to the CPU, `Module.to` makes new parameters and unties weights."""
    return all(
        type(x) in (Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and not x.is_quantized
        and x.device.type in ("cpu", context.NAME)
        for x in (a, b)
    )


def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone" or hasattr(torch, taken):
        raise UnsupportedError(f"PyTorch has room for one added device, and {taken!r} has taken it")
    _setup_privateuseone_for_python_backend(context.NAME, backend_module=module)
    ops, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([ops, everything])

    known = kernels.kernels()
    for op, kernel in (known | foreach.kernels(known) | optimisers.kernels(known)).items():
        (ops if op.namespace == "aten" else library.LIBRARY).impl(op, kernel, "PrivateUse1")
    everything.fallback(any_operator, "PrivateUse1")
    for op, kernel in autocast.kernels():
        ops.impl(op, kernel, "AutocastPrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        ops.impl("_has_compatible_shallow_copy_type", _can_share_a_parameter, key)
        ops.impl("scaled_dot_product_attention", attention.scaled_dot_product_attention, key)
    # These would resolve a lazy sign by a copy, which is the very operator.
    for key in ("Conjugate", "Negative"):
        ops.impl("_copy_from", torch.library.fallthrough_kernel, key)
    # Uploads go through staging memory anyway, and there is no allocator for pinned memory.
    ops.impl("_pin_memory", lambda x, device=None: x.clone(), "CPU")
    storages.install()
