"""Whether a device can compute a value at all."""

from anygpu.backends.base import Capabilities
from anygpu.ir import dtypes
from anygpu.ir.graph import Kind, Value
from anygpu.kernels.attention.heads import DEEPEST_HEAD
from anygpu.kernels.codegen import scalars
from anygpu.kernels.custom.call import call_of
from anygpu.kernels.registry import implementations
from anygpu.ops import attend, recurrence


def needs_decomposing(value: Value) -> bool:
    """Whether this is a composite that its own kernels cannot take."""
    if value.op.decomposition is None:
        return False
    if value.op is attend.ATTENTION:
        depths = (value.inputs[0].shape[-1], value.shape[-1])
        if not all(isinstance(depth, int) and 0 < depth <= DEEPEST_HEAD for depth in depths):
            return True
    return value.dtype == dtypes.float64 or not implementations(value.op)


def obstacle(value: Value, capabilities: Capabilities) -> str | None:
    """Why the device cannot compute `value` from its inputs, or None if it can."""
    if (call := call_of(value)) and (reason := call.obstacle(capabilities)):
        return reason
    types = {x.dtype for x in (value, *value.inputs)}
    for dtype in types:
        feature = scalars.needs(dtype)
        if feature is not None and feature not in capabilities.features:
            return f"the device has no {feature}"
    pointwise = value.op.kind is Kind.POINTWISE or value.op is recurrence.RECURRENT
    if pointwise and dtypes.float64 in types and value.op.name not in scalars.IN_FLOAT64:
        return f"shaders have no {value.op} in float64"
    if not implementations(value.op) and value.op.decomposition is None:
        return f"there is no kernel for {value.op}"
    return None
