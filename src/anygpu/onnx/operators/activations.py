"""Activation functions, softmax among them."""

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.onnx.registry import choose, operator


@operator("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@operator("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return ops.leaky_relu(x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.thresholded_relu(x, alpha)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.elu(x, alpha)


@operator("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return ops.selu(x, alpha, gamma)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.celu(x, alpha)


@operator("Sigmoid")
def sigmoid(x: Value) -> Value:
    return ops.sigmoid(x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.hard_sigmoid(x, alpha, beta)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return ops.hard_swish(x)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.silu(x, alpha)


@operator("SwiGLU")
def swiglu(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return swish(gate, alpha=alpha) * x


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    tanh = choose("approximation", approximate, {"none": False, "tanh": True})
    return ops.gelu(x, approximate=tanh)


@operator("GeGLU")
def geglu(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return gelu(gate, approximate=approximate) * x


@operator("Softplus")
def softplus(x: Value) -> Value:
    return ops.softplus(x)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return ops.softsign(x)


@operator("Mish")
def mish(x: Value) -> Value:
    return x * ops.tanh(ops.softplus(x))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return ops.shrink(x, lambd, bias)


def _from(axis: int, x: Value) -> range:
    """Before opset 13, an axis stands for itself and all that follow it."""
    return range(axis, 0 if axis < 0 else max(x.rank, axis + 1))


@operator("Softmax")
def flat_softmax(x: Value, *, axis: int = 1) -> Value:
    return ops.softmax(x, _from(axis, x))


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.softmax(x, axis)


@operator("LogSoftmax")
def flat_log_softmax(x: Value, *, axis: int = 1) -> Value:
    return ops.softmax(x, _from(axis, x), log=True)


@operator("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.softmax(x, axis, log=True)


@operator("Hardmax")
def flat_hardmax(x: Value, *, axis: int = 1) -> Value:
    return ops.hardmax(x, _from(axis, x))


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return ops.hardmax(x, axis)
