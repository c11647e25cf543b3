"""Tries the parts of PyTorch that the device relies on, and that are no public interface.

It opens no GPU, since the program may yet choose one, or fork.
"""

import contextlib
from collections.abc import Iterator

import torch

from anygpu.errors import UnsupportedError

TESTED = ("2.11", "2.13", "2.16")


def _release() -> str:
    return ".".join(torch.__version__.split(".")[:2])


def _check() -> None:
    from anygpu.runtime.memory.pool import Lease
    from anygpu.runtime.memory.tensor import HostBuffer
    from anygpu.torch.runtime import context, memory

    lease = Lease(HostBuffer(48))
    x = memory.tensor_on(memory.storage_on(lease, 48), torch.float32, (3, 4), (4, 1))
    x.view(2, 6)  # the second call takes another path
    view = x.view(2, 6).t()[1:]
    facts = {
        "the device": view.device == torch.Generator(context.NAME).device == context.torch_device(),
        "the layout": (view.shape, view.stride(), view.storage_offset()) == ((5, 2), (1, 6), 1),
        "the memory": memory.lease_of(view) is lease,
        "the base": view._base is x,
    }
    if wrong := [name for name, holds in facts.items() if not holds]:
        raise ValueError(f"{wrong[0]} of a view is wrong")


@contextlib.contextmanager
def if_untested() -> Iterator[None]:
    """Goes around the registration, which also fails on a name that PyTorch has dropped."""
    if _release() in TESTED:
        yield
        return
    try:
        yield
        with torch.inference_mode(False):
            _check()
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"anygpu does not work with PyTorch {torch.__version__} ({error!r}). "
            f"Upgrade anygpu, or install PyTorch {TESTED[-1]}"
        ) from error
