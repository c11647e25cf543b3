"""Convolutions, and the padding rules that pooling shares with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.registry import choose, grouped, operator
from anygpu.ops.convolution import per_axis

Ints = tuple[int, ...]
Widths = list[tuple[Size, Size]]

_IS_SAME = {"": False, "NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def explicit_padding(pads: Ints, count: int) -> Widths:
    """ONNX lists every axis's start, and then every axis's end."""
    if pads and len(pads) != 2 * count:
        raise InputError(f"pads {list(pads)} do not fit {count} spatial axes")
    return [(pads[i], pads[i + count]) if pads else (0, 0) for i in range(count)]


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _spans(x: Value, kernel: Sequence[Size], dilations: Ints) -> list[Size]:
    if len(kernel) != x.rank - 2:
        raise InputError(f"a kernel of {list(kernel)} does not fit the input {list(x.shape)}")
    gaps = per_axis("dilations", dilations or 1, len(kernel))
    return [(k - 1) * gap + 1 for k, gap in zip(kernel, gaps, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Sliding:
    """The attributes that move a window over the spatial axes."""

    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    @property
    def is_same(self) -> bool:
        return choose("auto_pad", self.auto_pad, _IS_SAME)

    def stated_padding(self, count: int) -> Widths:
        return explicit_padding(() if self.auto_pad == "VALID" else self.pads, count)

    def padding(self, x: Value, kernel: Sequence[Size]) -> Widths:
        spans = _spans(x, kernel, self.dilations)
        if not self.is_same:
            return self.stated_padding(len(spans))
        widths = []
        steps = per_axis("strides", self.strides or 1, len(spans))
        for size, span, step in zip(x.shape[2:], spans, steps, strict=True):
            total = (sizes.ceil_divide(size, step) - 1) * step + span - size
            if not sizes.is_nonnegative(span - step):
                total = sizes.maximum(total, 0)
            widths.append(_halves(total, self.auto_pad))
        return widths


def with_kernel(w: Value, kernel_shape: Ints) -> Value:
    """The weights, with the sizes that the attribute declares."""
    message = f"kernel_shape {list(kernel_shape)} does not fit the weights {list(w.shape)}"
    if kernel_shape and len(kernel_shape) != w.rank - 2:
        raise InputError(message)
    for size, declared in zip(w.shape[2:], kernel_shape, strict=False):
        w.graph.guards.require_equal(size, declared, message)
    return ops.reshape(w, (*w.shape[:2], *map(w.graph.guards.fix, w.shape[2:])))


class Geometry(TypedDict):
    stride: Ints | int
    padding: Widths
    dilation: Ints | int
    groups: int


@dataclass(frozen=True, kw_only=True)
class Convolving(Sliding):
    """The attributes of every kind of convolution."""

    group: int = 1
    kernel_shape: Ints = ()

    def fit(self, x: Value, w: Value) -> tuple[Value, Geometry]:
        """The weights with their declared sizes, and the options for `ops.conv`."""
        w = with_kernel(w, self.kernel_shape)
        return w, Geometry(
            stride=self.strides or 1,
            padding=self.padding(x, w.shape[2:]),
            dilation=self.dilations or 1,
            groups=self.group,
        )

    def convolve(self, x: Value, w: Value, bias: Value | None) -> Value:
        w, geometry = self.fit(x, w)
        return ops.conv(x, w, bias, **geometry)


@operator("Conv")
@grouped
def conv(x: Value, w: Value, bias: Value | None = None, *, how: Convolving) -> Value:
    return how.convolve(x, w, bias)


@operator("ConvTranspose")
@grouped
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    how: Convolving,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Value:
    w, n = with_kernel(w, how.kernel_shape), x.rank - 2
    spans, steps = _spans(x, w.shape[2:], how.dilations), per_axis("strides", how.strides or 1, n)
    extra = per_axis("output_padding", output_padding or 0, n)
    padding = how.stated_padding(n)
    if how.is_same or output_shape:
        for i, size in enumerate(x.shape[2:]):
            wanted = per_axis("output_shape", output_shape[-n:], n)[i] if output_shape else None
            full = (size - 1) * steps[i] + extra[i] + spans[i]
            total = full - (size * steps[i] if wanted is None else wanted)
            # An output longer than the weights reach grows at its end.
            padding[i] = (
                _halves(total, how.auto_pad) if x.graph.guards.at_most(0, total) else (0, total)
            )
    return ops.conv_transpose(
        x,
        w,
        bias,
        stride=steps,
        padding=padding,
        output_padding=extra,
        dilation=how.dilations or 1,
        groups=how.group,
    )


@operator("CausalConvWithState")
def causal_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    w, length = with_kernel(w, ()), x.shape[-1]
    history = (w.shape[-1] - 1) * dilation
    whole = ops.pad(x, [(history, 0)]) if state is None else ops.concat([state, x], 2)
    if not x.graph.guards.equal(length, 0):
        x = ops.conv(whole, w, bias, dilation=dilation, groups=x.graph.guards.fix(w.shape[0]))
    gated = choose("activation", activation, {"none": False, "silu": True, "swish": True})
    return [ops.silu(x) if gated else x, ops.narrow(whole, 2, length, history)]


@operator("Col2Im")
def col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    image = host.sizes_of(image_shape)
    padding = explicit_padding(pads, len(image))
    block = host.ints_of(block_shape)
    return ops.fold(x, image, block, stride=strides or 1, padding=padding, dilation=dilations or 1)
