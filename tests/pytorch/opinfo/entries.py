"""The suite's entries, and their samples on either device."""

import contextlib
import functools
import random
import tomllib
from pathlib import Path
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves, tree_map

# Random entries fix their seed at each call, which would leave one draw to take statistics of.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def _fixed_sketch(matrix, rank, *args, basis=torch._lowrank.get_approximate_basis, **kwargs):
    """Low-rank results barely depend on their random matrix, so statistics would see rounding.

    With the same one on each device, they are compared value for value.
    """
    drawn = torch.randn(matrix.shape[-1], rank, generator=torch.Generator().manual_seed(0))
    with mock.patch("torch.randn", lambda *_, dtype, device: drawn.to(device, dtype)):
        return basis(matrix, rank, *args, **kwargs)


torch._lowrank.get_approximate_basis = _fixed_sketch

_INDICES_ON_THE_CPU = {"tensor_split"}  # as PyTorch demands of every device


def listed(name):
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


@functools.cache
def excluded():
    return {name for group in listed("excluded.toml").values() for name in group}


def known_failures(dtype):
    """The cause, for each counted entry that does not pass."""
    known, kind = listed("known.toml"), "complex" if dtype.is_complex else "half"
    return known["any"] | ({} if dtype == torch.float32 else known[kind])


@functools.cache
def entries(dtype):
    return {op.full_name: op for op in database.op_db if dtype in op.supported_dtypes("cpu")}


def tolerances(entry, dtype):
    """(rtol, atol): PyTorch's defaults, or what the entry declares for all tests and devices."""
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    for item in entry.decorators:
        if any(getattr(item, x, None) for x in ("device_type", "cls_name", "test_name")):
            continue
        for decorator in getattr(item, "decorators", [item]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                declared = decorator.d[dtype]
                rtol, atol = max(rtol, declared.rtol), max(atol, declared.atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return rtol, atol


def has_backward(entry, dtype):
    differentiable = entry.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    return differentiable and dtype in entry.supported_backward_dtypes("cpu")


def samples(entry, dtype, most=None, seed=0):
    """Each with its number. With `most`, a seeded choice of them."""
    found = entry.sample_inputs("cpu", dtype, requires_grad=has_backward(entry, dtype))
    found = list(enumerate(found))
    if most is None or most >= len(found):
        return found
    return sorted(random.Random(f"{seed} {entry.full_name}").sample(found, most))


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Call:
    """A copy of a sample on `device`, with the same strides, offsets and shared storages.

    `convert` changes the elements of each storage, and `retype` each argument that names a type.
    """

    def __init__(self, entry, sample, device, convert=lambda x: x, retype=lambda x: x):
        self.device, self._convert, self._retype, self._storages = device, convert, retype, {}
        self.input, self.kwargs = tree_map(self._moved, (sample.input, dict(sample.kwargs)))
        stay = entry.name in _INDICES_ON_THE_CPU
        self.args = sample.args if stay else tree_map(self._moved, sample.args)
        self.tensors = tensors_in((self.input, () if stay else self.args, self.kwargs))

    def _moved(self, x):
        if isinstance(x, torch.device | str) and str(x) == "cpu":
            return torch.device(self.device)
        if isinstance(x, torch.dtype):
            return self._retype(x)
        if not isinstance(x, torch.Tensor):
            return x
        if x.layout != torch.strided or x.is_conj() or x.is_neg():
            moved = self._convert(x.detach()).to(self.device, copy=True)
        else:
            key = x.untyped_storage()._cdata, x.dtype
            if key not in self._storages:
                whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
                self._storages[key] = self._convert(whole).to(self.device, copy=True)
            moved = self._storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
        return moved.detach().requires_grad_(x.requires_grad)

    def __call__(self, function):
        # Some samples of factories name no device.
        with contextlib.nullcontext() if self.tensors else torch.device(self.device):
            return function(self.input, *self.args, **self.kwargs)
