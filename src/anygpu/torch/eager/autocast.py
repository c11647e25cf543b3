"""Which operators autocast runs in 16 bits, and which in float32. The choices are CUDA's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from anygpu.torch import schemas
from anygpu.torch.runtime import context, memory
from anygpu.torch.schemas import Operator

KEY = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastPrivateUse1"))

_NARROW = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    cross_entropy_loss dist pdist cdist renorm logsumexp norm stft fft_fft fft_ifft fft_rfft
    fft_irfft fft_hfft fft_ihfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_hfft2 fft_ihfft2
    fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_hfftn fft_ihfftn
"""
# These stay as they are where the caller has named the result's type.
_ACCUMULATING = """
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""


def _is_eligible(x: object) -> bool:
    if not isinstance(x, Tensor):
        return False
    return x.is_floating_point() and x.dtype != torch.float64 and memory.is_ours(x)


def cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list | tuple):
        return [cast(item, dtype) for item in x]
    return x.to(dtype) if _is_eligible(x) and x.dtype != dtype else x


def _narrow(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    return torch.get_autocast_dtype(context.NAME)


def _float32(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    return torch.float32


def _accumulating(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.dtype | None:
    return None if schemas.named(op, args, kwargs).get("dtype") else torch.float32


def _widest(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    return torch.float32 if len({x.dtype for x in args if _is_eligible(x)}) > 1 else None


def _call(op: Operator, policy: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(KEY):
        if (dtype := policy(op, args, kwargs)) is not None:
            args = tuple(cast(x, dtype) for x in args)
            kwargs = {name: cast(x, dtype) for name, x in kwargs.items()}
        return op(*args, **kwargs)


def in_16_bits(op: Operator, /, *args: Any) -> Any:
    return _call(op, _narrow, *args)


def in_float32(op: Operator, /, *args: Any) -> Any:
    return _call(op, _float32, *args)


def kernels() -> Iterator[tuple[Operator, Callable[..., Any]]]:
    policies = {
        _NARROW: _narrow,
        _FLOAT32: _float32,
        _ACCUMULATING: _accumulating,
        _WIDEST: _widest,
    }
    for names, policy in policies.items():
        for name in names.split():
            for op in schemas.overloads(getattr(torch.ops.aten, name)):
                if (
                    not op._schema.is_mutable
                    and "Dimname" not in str(op._schema)
                    and "name" not in op._overloadname
                ):
                    yield op, functools.partial(_call, op, policy)
