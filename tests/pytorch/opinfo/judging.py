"""Whether the device's results are right. Each judge raises `Wrong` if they are not.

A number is right if it is within PyTorch's tolerance of the CPU's. Failing that, it may be no
further from the float64 result than that tolerance and `_SLACK` times its rounding noise: the
larger of the CPU's own error, and the change in the float64 result when the inputs move by one
unit in the last place. So a long sum may round otherwise, and a well-conditioned result may not.
"""

import math

import torch

DRAWS = 32  # of a random entry, on each device
_SLACK = 8
_MOST_DEVIATIONS = 5
_MOST_RANKED = 1024  # elements of a random result


class Wrong(AssertionError):
    pass


def _described(x):
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x)


def same_kind(ours, theirs):
    if len(ours) != len(theirs):
        raise Wrong(f"{len(ours)} results in place of {len(theirs)}")
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if _described(a) != _described(b):
            raise Wrong(f"result {i} is {_described(a)}, not {_described(b)}")


def _real(x):
    return (torch.view_as_real(x.to(torch.complex128)) if x.is_complex() else x).double()


def _misses(ours, theirs, tolerances):
    if not (ours.is_floating_point() or ours.is_complex()):
        return ours != theirs
    rtol, atol = tolerances(ours.dtype)
    return ~torch.isclose(_real(ours), _real(theirs), rtol, atol, equal_nan=True)


def _within_noise(ours, theirs, exact, nudged, tolerances):
    rtol, atol = tolerances(ours.dtype)
    # A nudge may cross a step of the function, and that is no noise.
    most = math.sqrt(torch.finfo(ours.dtype).eps) * _real(exact).nan_to_num(0, 0, 0).abs().max()
    ours, theirs, exact = _real(ours), _real(theirs), _real(exact)
    noise = (theirs - exact).abs().nan_to_num(0, 0, 0)
    for other in nudged:
        change = (_real(other) - exact).abs().nan_to_num(0, 0, 0)
        noise = torch.maximum(noise, change.where(change <= most, 0))
    near = (ours - exact).abs() <= atol + rtol * exact.abs() + _SLACK * noise
    return near & exact.isfinite()


def close(ours, theirs, tolerances, references):
    """`references()` gives float64 results: for the inputs, and then for nudged ones."""
    same_kind(ours, theirs)
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if not isinstance(a, torch.Tensor):
            continue
        misses = _misses(a, b, tolerances)
        if misses.any() and (a.is_floating_point() or a.is_complex()):
            wide = [x[i] for x in references() if x[i].shape == a.shape]
            if wide:
                misses &= ~_within_noise(a, b, wide[0], wide[1:], tolerances)
        if misses.any():
            at = tuple(misses.nonzero()[0].tolist())[: a.dim()]
            raise Wrong(
                f"result {i} differs in {int(misses.sum())} of {misses.numel()} places: "
                f"{a[at].item()} at {list(at)} should be {b[at].item()}"
            )


def same_distribution(ours, theirs, tolerances):
    """Each is a list of draws. Every element is ranked among its values in all of them.

    The ranks' mean and spread must agree between the devices. A draw counts as one observation,
    since its elements may depend on each other.
    """
    for i, first in enumerate(theirs[0]):
        if not isinstance(first, torch.Tensor) or not first.numel():
            continue
        rtol, atol = tolerances(first.dtype)
        draws = torch.stack([_real(x[i]).flatten()[:_MOST_RANKED] for x in ours + theirs])
        finite = draws.isfinite()
        if finite[DRAWS:].all() and not finite.all():
            raise Wrong(f"result {i} is not always finite")
        a, b = draws[:, None], draws[None]
        order = (a - b).sign().nan_to_num(0) * ((a - b).abs() > atol + rtol * (a.abs() + b.abs()))
        ranks = order.mean(1)
        for name, figure in (("mean", ranks.mean(1)), ("spread", ranks.square().mean(1))):
            gap = figure[:DRAWS].mean() - figure[DRAWS:].mean()
            if gap.abs() > _MOST_DEVIATIONS * figure.std() * math.sqrt(2 / DRAWS) + 1e-9:
                raise Wrong(f"result {i} is drawn with another {name} than on the CPU")


# Selections that may take any of equal elements, and where `dim` is among their arguments.
TIES = {"topk": 1, "kthvalue": 1, "mode": 0, "median": 0, "nanmedian": 0}


def with_our_ties(entry, sample, indices):
    """The entry's function, but choosing `indices`, which must select the values that it does."""
    position = TIES[entry.name]
    dim = sample.args[position] if len(sample.args) > position else sample.kwargs.get("dim", -1)
    x = torch.atleast_1d(sample.input.detach())
    values = entry.op(sample.input.detach(), *sample.args, **sample.kwargs)[0]
    same_kind([indices], [values.long()])
    along = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    if ((along < 0) | (along >= x.shape[dim])).any() or (
        along.sort(dim)[0].diff(1, dim) == 0
    ).any():
        raise Wrong("its indices repeat, or are out of range")
    chosen, values = x.gather(dim, along), values.reshape(along.shape)
    if not (sample.args[3] if len(sample.args) > 3 else sample.kwargs.get("sorted", True)):
        chosen, values = chosen.sort(dim)[0], values.sort(dim)[0]
    if _misses(chosen, values, lambda _: (0, 0)).any():
        raise Wrong("its indices select other values than the CPU's do")
    return lambda x, *_, **__: (torch.atleast_1d(x).gather(dim, along).view(indices.shape), indices)


_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit")


def as_on_gpus(entry, function):
    """Unlike on the CPU, a norm's statistics are float32 at least, and given outside training."""

    def widened(x):
        is_narrow = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
        return x.detach().float() if is_narrow else x

    def norm(x, *args):
        wide = [*map(widened, (x, *args))]
        precise = None if wide[0] is x else function(*wide)
        y, *saved = function(x, *args)
        saved = saved if precise is None else precise[1:]
        if entry.name in _BATCH_NORMS and len(args) == 7 and not args[4]:
            saved = wide[3].clone(), (wide[4] + args[6]).rsqrt()
        return y, *saved

    is_norm = entry.name in (*_BATCH_NORMS, "_batch_norm_with_update", "native_layer_norm")
    return norm if is_norm else function
