"""Runs an entry's samples on the device and on the CPU, and says how it fared."""

import contextlib
import functools
import traceback
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

import anygpu.torch
from anygpu.errors import UnsupportedError
from tests.pytorch.opinfo import entries, judging
from tests.pytorch.opinfo.entries import Call, tensors_in
from tests.pytorch.opinfo.judging import Wrong

DEVICE = "anygpu"
# From the best to the worst. An entry is absent if the CPU runs none of its samples.
STATES = ("absent", "passed", "fallback", "refused", "crashed", "wrong")
_NUDGES = 4
_UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided"),
    *("new_empty", "new_empty_strided", "resize_", "resize_as_"),
}


@dataclass
class Outcome:
    """The worst of an entry's samples in one direction."""

    state: str = "absent"
    detail: str = ""
    fallbacks: list[str] = field(default_factory=list)
    samples: int = 0

    def add(self, other):
        if STATES.index(other.state) > STATES.index(self.state):
            self.state, self.detail = other.state, other.detail
        self.fallbacks = sorted({*self.fallbacks, *other.fallbacks})
        self.samples += other.samples

    def __str__(self):
        return f"{self.state}: {self.detail or ', '.join(self.fallbacks)}"


class _Invalid(Exception):
    """The CPU does not run this sample."""


def _on_host(results, device):
    def fetched(x):
        if isinstance(x, float):
            return torch.tensor(x, dtype=torch.float64)
        if not isinstance(x, torch.Tensor):
            return x
        if x.device.type != device:
            raise Wrong(f"a result is on {x.device}")
        return x.detach().cpu().to_dense().resolve_conj().resolve_neg()

    return [fetched(x) for x in tree_leaves(results)]


def _forward(function, sample, call):
    """The results, and then the arguments, which must change only as they do on the CPU."""
    with torch.no_grad():
        results = call(function)
    return _on_host([results, call.tensors], call.device)


def _in_place(function, sample, call):
    with torch.no_grad():
        result = call(function)
    if isinstance(result, torch.Tensor) and result is not call.input:
        raise Wrong("the in-place form returns another tensor")
    return _on_host(call.input, call.device)


def _backward(function, sample, call):
    inputs = [x for x in call.tensors if x.requires_grad]
    outputs = sample.output_process_fn_grad(call(function))
    outputs = [y for y in tensors_in(outputs) if y.requires_grad]
    seeded = torch.Generator().manual_seed(0)
    # These are exact in every type, so the float64 reference has the same.
    cotangents = [torch.randint(-128, 129, y.shape, generator=seeded) / 64 for y in outputs]
    cotangents = [x.to(y.dtype).to(y.device) for x, y in zip(cotangents, outputs, strict=True)]
    if not outputs:
        raise Wrong("no result has a gradient")
    grads = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    grads = [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, grads, strict=True)]
    return _on_host(grads, call.device)


class _Trial:
    """One sample, run in one of the three ways above."""

    def __init__(self, entry, sample, dtype, way, function):
        self._entry, self._sample, self._dtype = entry, sample, dtype
        self._way, self._function = way, function
        self._reference = judging.as_on_gpus(entry, function)
        self._tolerances = functools.partial(entries.tolerances, entry)

    def _run(self, device, seed=0, **changes):
        torch.manual_seed(seed)
        function = self._reference if device == "cpu" else self._function
        return self._way(function, self._sample, Call(self._entry, self._sample, device, **changes))

    def _references(self):
        seeded, unit = torch.Generator().manual_seed(0), torch.finfo(self._narrow()).eps

        def widened(size, x):
            if x.is_complex() and x.layout == torch.strided:
                return torch.complex(widened(size, x.real), widened(size, x.imag))
            if not x.is_floating_point() or x.layout != torch.strided:
                return x
            noise = torch.rand(x.shape, generator=seeded, dtype=torch.float64) * 2 - 1
            return x.double() * (1 + size * noise)

        def retype(dtype):
            if dtype.is_complex:
                return torch.complex128
            return torch.float64 if dtype.is_floating_point else dtype

        found = []
        with contextlib.suppress(Exception):  # a nudged input may be invalid
            for size in (0, *[unit] * _NUDGES):
                convert = functools.partial(widened, size)
                found.append(self._run("cpu", convert=convert, retype=retype))
        return found

    def _narrow(self):
        return self._dtype if self._dtype.is_floating_point else torch.float32

    def _judge_random(self, ours):
        for a, b in zip(ours, self._run(DEVICE), strict=True):
            torch.testing.assert_close(
                a, b, equal_nan=True, msg="the same seed gives other results"
            )
        draws = [[self._run(x, seed) for seed in range(judging.DRAWS)] for x in (DEVICE, "cpu")]
        judging.same_distribution(*draws, self._tolerances)

    def _follow_ties(self):
        with torch.no_grad():
            ours = Call(self._entry, self._sample, DEVICE)(self._function)
        if isinstance(ours, tuple) and ours[1].numel():
            self._reference = judging.with_our_ties(self._entry, self._sample, ours[1].cpu())

    def judge(self):
        unused = torch.manual_seed(0).get_state()
        try:
            theirs = self._run("cpu")
        except Exception as error:
            raise _Invalid from error
        is_random = not torch.equal(unused, torch.get_rng_state())
        if self._entry.name in judging.TIES:
            self._follow_ties()
            theirs = self._run("cpu")
        ours = self._run(DEVICE)
        judging.same_kind(ours, theirs)
        if is_random:
            self._judge_random(ours)
        elif self._entry.name not in _UNINITIALISED:
            judging.close(ours, theirs, self._tolerances, functools.cache(self._references))


def _outcome(trial, label, verbose):
    anygpu.torch.fallbacks(reset=True)
    try:
        trial.judge()
    except _Invalid:
        return Outcome()
    except Exception as error:
        if verbose:
            print(label, traceback.format_exc(), sep="\n")
        refused = isinstance(error, UnsupportedError | NotImplementedError)
        state = (
            "wrong" if isinstance(error, AssertionError) else "refused" if refused else "crashed"
        )
        first_line = str(error).strip().partition("\n")[0][:200]
        return Outcome(state, f"{type(error).__name__}: {first_line} ({label})", samples=1)
    fallbacks = sorted(anygpu.torch.fallbacks())
    return Outcome("fallback" if fallbacks else "passed", "", fallbacks, 1)


def check(entry, dtype, most=None, seed=0, share=slice(None), verbose=False):
    """The outcome of each direction. Backward runs forward too, and counts its fallbacks."""
    outcomes = {"forward": Outcome(), "backward": Outcome()}
    with warnings.catch_warnings():
        warnings.simplefilter("default" if verbose else "ignore")
        for number, sample in entries.samples(entry, dtype, most, seed)[share]:
            ways = [("forward", _forward, entry.op)]
            if entry.inplace_variant and not sample.broadcasts_input:
                ways.append(("forward", _in_place, entry.inplace_variant))
            if entries.has_backward(entry, dtype):
                ways.append(("backward", _backward, entry.op))
            for direction, way, function in ways:
                label = f"{way.__name__[1:]} of sample {number}"
                label += f", {sample.summary()}" if verbose else ""
                trial = _Trial(entry, sample, dtype, way, function)
                outcomes[direction].add(_outcome(trial, label, verbose))
    return outcomes
