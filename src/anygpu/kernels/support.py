"""Whether a device can compute a value at all."""

from anygpu.backends.base import Capabilities, Feature
from anygpu.ir import dtypes
from anygpu.ir.graph import Kind, Value
from anygpu.kernels.attention.heads import DEEPEST_HEAD
from anygpu.kernels.custom.call import call_of
from anygpu.kernels.registry import implementations
from anygpu.ops import attend, reductions, scans, scattering, sorting

_LONG = (dtypes.int64, dtypes.uint64)
# The kernels that, like element-wise ones, take `long.slang` in place of 64-bit integers.
_WITH_PAIRS_OF_WORDS = (
    *(reductions.REDUCE, reductions.ARG_REDUCE, scans.CUMULATIVE),
    *(scattering.SCATTER, sorting.ARGSORT),
)


def needs_decomposing(value: Value) -> bool:
    """Whether this is a composite that its own kernels cannot take."""
    if value.op.decomposition is None:
        return False
    if value.op is attend.ATTENTION:
        products = 2 if value.attrs.get("factor_steps") else 1
        depths = (value.inputs[0].shape[-1] // products, value.shape[-1])
        if not all(isinstance(depth, int) and 0 < depth <= DEEPEST_HEAD for depth in depths):
            return True
    return value.dtype == dtypes.float64 or not implementations(value.op)


def obstacle(value: Value, capabilities: Capabilities) -> str | None:
    """Why the device cannot compute `value` from its inputs, or None if it can."""
    if (call := call_of(value)) and (reason := call.obstacle(capabilities)):
        return reason
    types = {x.dtype for x in (value, *value.inputs)}
    if dtypes.float64 in types and Feature.FLOAT64 not in capabilities.features:
        return f"the device has no {Feature.FLOAT64}"
    has_words = value.op.kind is not Kind.KERNEL or value.op in _WITH_PAIRS_OF_WORDS
    if not (types.isdisjoint(_LONG) or has_words or Feature.INT64 in capabilities.features):
        return f"the device has no {Feature.INT64}"
    if not implementations(value.op) and value.op.decomposition is None:
        return f"there is no kernel for {value.op}"
    return None
