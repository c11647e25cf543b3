"""Gives torchvision's operators the device's kernels, and their rules for autocast."""

import functools
from types import ModuleType
from typing import Any

import torch

from anygpu.torch.eager import autocast, vision
from anygpu.torch.lowerings.registry import composite
from anygpu.torch.schemas import Operator

_IN_FLOAT32 = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_LIBRARY = torch.library.Library("torchvision", "IMPL")


def _in_float32(op: Operator, x: torch.Tensor, *args: Any) -> Any:
    result = autocast.in_float32(op, x, *args)
    first, *others = result if isinstance(result, tuple) else [result]
    first = first.to(x.dtype) if first.is_floating_point() else first
    return (first, *others) if others else first


def install(module: ModuleType) -> None:
    for name, spelling in vision.SPELLINGS.items():
        composite(getattr(torch.ops.torchvision, name).default)(spelling)
    for name in _IN_FLOAT32:
        op = getattr(torch.ops.torchvision, name).default
        _LIBRARY.impl(op, functools.partial(_in_float32, op), "AutocastPrivateUse1")
