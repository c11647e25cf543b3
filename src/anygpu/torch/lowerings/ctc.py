"""The loss of connectionist temporal classification, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ops.creation import positions
from anygpu.ops.indexing import take, take_along
from anygpu.torch.lowerings.operands import checked_index, filled
from anygpu.torch.lowerings.registry import aten, composite, lowering
from anygpu.torch.lowerings.special import shader, single

_RECURSION = shader("ctc")
_MOST_GROUPS = 65535

Lengths = Sequence[int] | Tensor


class _Lattice:
    """The frames of each sample against its states: its labels, with a blank around each."""

    def __init__(
        self, scores: Value, targets: Value, frames: Value, lengths: Value, blank: int
    ) -> None:
        if targets.rank != 2:
            raise UnsupportedError("its targets are concatenated")
        self.scores = ops.move_axis(ops.cast(scores, single(scores.dtype)), 0, 1)
        _, steps, classes = self.scores.shape
        longest = targets.shape[1]
        self.frames = checked_index(frames, steps + 1)
        self.used = 2 * checked_index(lengths, longest + 1) + 1

        state = ops.iota(scores.graph, 2 * longest + 1)
        labels = take(ops.pad(targets, [(0, 1)]), state / 2, 1)
        is_label = ops.equal(state & 1, 1) & (state < self.used[:, None])
        self.labels = checked_index(ops.where(is_label, labels, blank), classes)
        self.emissions = take_along(self.scores, self.labels[:, None], 2)

    def chances(self, *, reverse: bool = False) -> Value:
        batch, steps, states = self.emissions.shape
        groups = sizes.minimum(batch, _MOST_GROUPS)
        extents = {"batch": batch, "groups": groups, "steps": steps, "states": states}
        (result,) = _RECURSION(
            *(self.emissions, self.labels, self.frames, self.used),
            outputs=[(self.emissions.shape, dtypes.float32)],
            groups=[groups],
            parameters={**extents, "reverse": reverse},
        )
        return result


def _checked(
    scores: Tensor, targets: Tensor, frames: Lengths, lengths: Lengths
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets as rows, and the lengths, on the device: as lists, each would need a new plan."""
    frames, lengths = (torch.as_tensor(x, dtype=torch.int64).cpu() for x in (frames, lengths))
    if scores.dim() != 3 or not scores.numel() or targets.dim() not in (1, 2):
        raise RuntimeError(
            "ctc_loss expects log_probs that are [time, batch, classes] and not empty, and targets "
            f"with one or two axes, but got {list(scores.shape)} and {list(targets.shape)}"
        )
    steps, batch, _ = scores.shape
    for name, given, most in (
        ("input_lengths", frames, steps),
        ("target_lengths", lengths, targets.shape[-1]),
    ):
        if given.shape != (batch,):
            raise RuntimeError(f"{name} must be of size batch_size")
        if given.min() < 0 or given.max() > most:
            raise RuntimeError(f"Expected {name} to have values from 0 to {most}, but got {given}")
    if len(targets) != (batch if targets.dim() == 2 else lengths.sum()):
        raise RuntimeError(f"targets of {list(targets.shape)} do not fit the lengths {lengths}")
    targets = targets.to(scores.device)
    if targets.dim() == 1:
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(int(lengths.max()))
        targets = targets[places.clamp(max=len(targets) - 1).to(scores.device)]
    return targets, frames.to(scores.device), lengths.to(scores.device)


def _prepared(scores: Tensor, *rest: Any) -> tuple[Any, ...]:
    return (scores, *_checked(scores, *rest[:3]), *rest[3:])


def _loss_like(
    scores: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int = 0, *_: Any
) -> tuple[Tensor, Tensor]:
    steps, batch, classes = scores.shape
    is_typed = scores.is_floating_point() and targets.dtype in (torch.int32, torch.int64)
    if not is_typed or blank not in range(classes):
        raise UnsupportedError("its types or its blank are not valid")
    # Half precision would lose the small differences between long sums.
    chances = scores.new_empty((batch, steps, 2 * targets.shape[-1] + 1), dtype=torch.float32)
    return scores.new_empty(batch), chances


@lowering(aten._ctc_loss.Tensor, prepare=_prepared, results=_loss_like)
def ctc_loss(
    scores: Value, targets: Value, frames: Value, lengths: Value, blank: int = 0, *_: object
) -> tuple[Value, Value]:
    lattice = _Lattice(scores, targets, frames, lengths, blank)
    chances = lattice.chances()
    frames, used = lattice.frames[:, None, None], lattice.used[:, None, None]
    last = take_along(chances, ops.maximum(frames - 1, 0), 1)
    ends = ops.where(positions(last, 2) >= used - 2, last, -math.inf)
    losses = -ops.reduce_log_sum_exp(ends, 2, keepdims=True)
    losses = ops.where(ops.equal(frames, 0) & ops.equal(used, 1), 0, losses)
    return ops.squeeze(losses, (1, 2)), chances


@lowering(
    aten._ctc_loss_backward.Tensor,
    prepare=lambda grad, *rest: (grad, *_prepared(*rest)),
    results=lambda grad, scores, *_: scores.new_empty(scores.shape),
)
def ctc_loss_backward(
    grad: Value,
    scores: Value,
    targets: Value,
    frames: Value,
    lengths: Value,
    losses: Value,
    earlier: Value,
    blank: int,
    zero_infinity: bool = False,
) -> Value:
    """As in PyTorch, it takes the scores to be the result of a log-softmax."""
    lattice = _Lattice(scores, targets, frames, lengths, blank)
    grad, losses = (ops.cast(x, dtypes.float32)[:, None, None] for x in (grad, losses))
    # With a share of the loss added to each frame, the sums stay near 0, and keep their digits.
    share = losses / ops.cast(ops.maximum(lattice.frames, 1), dtypes.float32)[:, None, None]
    lattice.emissions += ops.where(share < math.inf, share, 0)
    through = lattice.chances() + lattice.chances(reverse=True)
    shares = ops.softmax(ops.where(through > -math.inf, through - lattice.emissions, through), 2)
    shares = ops.where(ops.equal(through, -math.inf), 0, shares)
    labels = ops.broadcast_to(lattice.labels[:, None], shares.shape)
    expected = ops.scatter_elements(filled(lattice.scores, 0), labels, shares, 2, reduction="add")
    slopes = (ops.exp(lattice.scores) - expected) * grad
    slopes = ops.where(ops.equal(losses, math.inf), 0 if zero_infinity else math.nan, slopes)
    is_frame = positions(slopes, 1) < lattice.frames[:, None, None]
    return ops.move_axis(ops.where(is_frame, slopes, 0), 0, 1)


@composite(aten._ctc_loss.default)
def ctc_loss_of_lists(scores: Tensor, targets: Tensor, *rest: Any) -> Any:
    return aten._ctc_loss.Tensor(scores, targets, *map(torch.tensor, rest[:2]), *rest[2:])


@composite(aten._ctc_loss_backward.default)
def ctc_loss_backward_of_lists(grad: Tensor, scores: Tensor, targets: Tensor, *rest: Any) -> Any:
    lengths = map(torch.tensor, rest[:2])
    return aten._ctc_loss_backward.Tensor(grad, scores, targets, *lengths, *rest[2:])
