"""Products, norms, attention and recurrent layers."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from anygpu import ops
from tests.ops.rows.row import IMAGE, Row, X, alike, normal

GAIN, SHIFT, MEAN = (normal(4, seed=seed) for seed in range(3))
VARIANCE = GAIN**2 + 0.1
SEQUENCES = normal(2, 3, 16), normal(2, 3, 8), normal(2, 3, 8, seed=1)
PAST = normal(2, 2, 6, 4), normal(2, 2, 6, 4, seed=1)


def grouped_attention(q, k, v, mask):
    y = F.scaled_dot_product_attention(heads(q), k, v, mask, enable_gqa=True)
    return y.transpose(1, 2).flatten(2), k, v


def heads(x):
    return x.unflatten(2, (-1, 4)).transpose(1, 2)


def appended_attention(q, k, v, past_k, past_v, starts, ends):
    k, v, keys = torch.cat([past_k, heads(k)], 2), torch.cat([past_v, heads(v)], 2), torch.arange(9)
    hidden = (keys < starts[:, None]) | (keys >= ends[:, None])
    return grouped_attention(q, k, v, -3.0 * hidden[:, None, None])


def written_attention(q, k, v, past_k, past_v, lengths):
    for row, at in enumerate(lengths):
        past_k[row, :, at : at + 3], past_v[row, :, at : at + 3] = heads(k)[row], heads(v)[row]
    newest = lengths[:, None, None, None] + torch.arange(3)[:, None]
    return grouped_attention(q, past_k, past_v, torch.arange(6) <= newest)


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def spatial_response_norm(x):
    return x / (2 + 0.5 * F.avg_pool2d(x * x, 3, 1, 1)) ** 0.75


def batch_norm_training(x, scale, bias):
    y = F.batch_norm(x, None, None, scale, bias, training=True)
    return y, *torch.var_mean(x, (0, 2, 3), correction=0)[::-1]


def recurrent(function, module, gate_order, gpu=False, **options):
    """Both directions over padded sequences. `gate_order` lists our gates in PyTorch's order."""
    depth, width = len(gate_order) * 4, 4

    def theirs(x, weights, recurrent_weights, bias, lengths):
        def reordered(tensor):
            return tensor.unflatten(0, (-1, width))[list(gate_order)].flatten(0, 1)

        layer = module(x.shape[2], width, bidirectional=True)
        for i, suffix in enumerate(["_l0", "_l0_reverse"]):
            parts = weights[i], recurrent_weights[i], *bias[i].chunk(2)
            for name, part in zip(
                ["weight_ih", "weight_hh", "bias_ih", "bias_hh"], parts, strict=True
            ):
                getattr(layer, name + suffix).data = reordered(part)
        y, states = layer(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        y = nn.utils.rnn.pad_packed_sequence(y)[0].unflatten(2, (2, width)).transpose(1, 2)
        return y, *(states if isinstance(states, tuple) else [states])

    def ours(*inputs):
        return function(*inputs[:-1], lengths=inputs[-1], direction="bidirectional", **options)

    parameters = normal(2, depth, 5), normal(2, depth, width) / 2, normal(2, 2 * depth)
    return Row(ours, theirs, normal(6, 3, 5), *parameters, np.array([2, 6, 5]), gpu=gpu)


ROWS = {
    "matmul": Row(ops.matmul, torch.matmul, X, normal(2, 1, 5, 6)),
    "gemm": Row(
        lambda a, b, c: ops.gemm(a, b, c, alpha=2, beta=-0.5, transpose_a=True, transpose_b=True),
        lambda a, b, c: torch.addmm(c, a.T, b.T, alpha=2, beta=-0.5),
        normal(5, 3),
        normal(4, 5),
        GAIN,
    ),
    "einsum": Row(
        lambda x: ops.einsum("bij,bkj", x, x), lambda x: torch.einsum("bij,bkj", x, x), X
    ),
    "determinant": Row(ops.determinant, torch.linalg.det, normal(4, 5, 5)),
    "determinant singular": Row(ops.determinant, torch.linalg.det, np.ones((3, 3), "float32")),
    "normalize": Row(
        lambda x: [ops.normalize(x, (1, 2)), ops.normalize(x, 0, rescale=False)],
        lambda x: [F.layer_norm(x, (4, 5)), x - x.mean(0)],
        X,
    ),
    "layer_norm": Row(
        ops.layer_norm, lambda x, *rest: F.layer_norm(x, [4], *rest), X.mT, GAIN, SHIFT
    ),
    "rms_norm": Row(ops.rms_norm, lambda x, gain: F.rms_norm(x, [4], gain, 1e-5), X.mT, GAIN),
    "group_norm": Row(lambda x: ops.group_norm(x, 2), lambda x: F.group_norm(x, 2), IMAGE),
    "batch_norm": Row(
        ops.batch_norm,
        lambda x, gain, shift, mean, variance: F.batch_norm(x, mean, variance, gain, shift),
        *(IMAGE, GAIN, SHIFT, MEAN, VARIANCE),
    ),
    "batch_norm_training": Row(ops.batch_norm_training, batch_norm_training, IMAGE, GAIN, SHIFT),
    "batch_norm_training last axis": Row(
        lambda x, gain: ops.batch_norm_training(x, gain[None, None], gain[None, None])[0],
        lambda x, gain: F.batch_norm(x.mT, None, None, gain, gain, training=True).mT,
        X.mT,
        GAIN,
    ),
    "lp_normalize": Row(
        lambda x: ops.lp_normalize(x, 1, p=1, epsilon=3), lambda x: F.normalize(x, 1, 1, 3), X
    ),
    "local_response_norm": alike(
        ops.local_response_norm, F.local_response_norm, IMAGE, size=3, alpha=0.5
    ),
    "local_response_norm spatial": Row(
        lambda x: ops.local_response_norm(x, 3, alpha=0.5, bias=2, across_channels=False),
        spatial_response_norm,
        IMAGE,
    ),
    "attention": Row(
        lambda *qkv: ops.attention(*qkv, causal=True),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        *(normal(2, 4, 5, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1)),
    ),
    "multi_head_attention": Row(
        lambda q, k, v, *rest: ops.multi_head_attention(
            q,
            k,
            v,
            heads=4,
            key_heads=2,
            past=rest[:2],
            key_starts=rest[2],
            key_ends=rest[3],
            mask_value=-3,
        ),
        appended_attention,
        *(*SEQUENCES, *PAST, np.array([0, 2]), np.array([5, 9])),
    ),
    "multi_head_attention in place": Row(
        lambda q, k, v, *rest: ops.multi_head_attention(
            q, k, v, heads=4, key_heads=2, past=rest[:2], past_lengths=rest[2], causal=True
        ),
        written_attention,
        *(*SEQUENCES, *PAST, np.array([3, 1])),
        gpu=True,
    ),
    "rotary_embedding": Row(
        ops.rotary_embedding, rotate, PAST[0], normal(6, 2), normal(6, 2, seed=1)
    ),
    "rnn": recurrent(ops.rnn, nn.RNN, [0]),
    "gru": recurrent(ops.gru, nn.GRU, [1, 0, 2], linear_before_reset=True),
    "lstm": recurrent(ops.lstm, nn.LSTM, [0, 2, 3, 1], gpu=True),
}
