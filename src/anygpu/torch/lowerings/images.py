"""Moving the pixels of images: padding from inside, shuffles, and patches as columns."""

from collections.abc import Iterator, Sequence

from anygpu import ops
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.creation import positions
from anygpu.ops.indexing import take
from anygpu.torch.lowerings.bands import Band, through
from anygpu.torch.lowerings.operands import per_axis, wide
from anygpu.torch.lowerings.registry import aten, lowering
from anygpu.torch.lowerings.upsampling import in_format_of


def _borders(x: Value, widths: Sequence[Size]) -> Iterator[tuple[int, Size, Size]]:
    """Each padded axis with its widths. PyTorch lists the last axis first. Negative ones crop."""
    for i in range(len(widths) // 2):
        if (widths[2 * i], widths[2 * i + 1]) != (0, 0):
            yield x.rank - 1 - i, widths[2 * i], widths[2 * i + 1]


def reflection_pad(x: Value, widths: Sequence[Size]) -> Value:
    for axis, before, after in _borders(x, widths):
        last = x.shape[axis] - 1
        at = ops.absolute(ops.iota(x.graph, before + last + 1 + after) - before)
        x = take(x, last - ops.absolute(last - at), axis)
    return x


def reflection_pad_backward(grad: Value, x: Value, widths: Sequence[Size]) -> Value:
    """Each pixel collects from itself and from its image in either edge."""
    bands = []
    for axis, before, _ in _borders(x, widths):
        last, at = x.shape[axis] - 1, ops.iota(x.graph, x.shape[axis])
        images = ops.stack([at, -at, 2 * last - at]) + before
        index = ops.clip(images, 0, grad.shape[axis] - 1)
        is_distinct = ops.stack([at >= 0, at > 0, at < last])
        bands.append(Band(axis, index, is_distinct & ops.equal(index, images)))
    return through(wide(grad), bands)


def replication_pad(x: Value, widths: Sequence[Size]) -> Value:
    for axis, before, after in _borders(x, widths):
        at = ops.iota(x.graph, before + x.shape[axis] + after) - before
        x = take(x, ops.clip(at, 0, x.shape[axis] - 1), axis)
    return x


def replication_pad_backward(grad: Value, x: Value, widths: Sequence[Size]) -> Value:
    grad = wide(grad)
    for axis, before, after in _borders(x, widths):
        length = grad.shape[axis]
        total = ops.pad(grad, [(-before, -after), *[(0, 0)] * (x.rank - 1 - axis)])
        head, tail = (sizes.minimum(sizes.maximum(n, 0), length) for n in (before, after))
        for edge, start, count in ((0, 0, head), (x.shape[axis] - 1, length - tail, tail)):
            if count != 0:
                border = ops.reduce_sum(ops.narrow(grad, axis, start, count), axis, keepdims=True)
                total = total + ops.where(ops.equal(positions(x, axis), edge), border, 0)
        grad = total
    return grad


for _rank in (1, 2, 3):
    for _name, _forward, _backward in (
        ("reflection", reflection_pad, reflection_pad_backward),
        ("replication", replication_pad, replication_pad_backward),
    ):
        _op = getattr(aten, f"{_name}_pad{_rank}d").default
        lowering(_op, results=in_format_of(_op))(_forward)
        _op = getattr(aten, f"{_name}_pad{_rank}d_backward").default
        lowering(_op, results=in_format_of(_op, 1))(_backward)


def _as_batch(x: Value, rank: int) -> Value:
    """With one axis, in place of none or several, before its last `rank`."""
    return ops.reshape(x, (sizes.product(x.shape[:-rank]), *x.shape[-rank:]))


def _restored(y: Value, x: Value, rank: int) -> Value:
    return ops.reshape(y, (*x.shape[:-rank], *y.shape[1:]))


@lowering(aten.pixel_shuffle.default, results=in_format_of(aten.pixel_shuffle))
def pixel_shuffle(x: Value, factor: int) -> Value:
    return _restored(ops.depth_to_space(_as_batch(x, 3), factor, order="CRD"), x, 3)


@lowering(aten.pixel_unshuffle.default, results=in_format_of(aten.pixel_unshuffle))
def pixel_unshuffle(x: Value, factor: int) -> Value:
    return _restored(ops.space_to_depth(_as_batch(x, 3), factor, order="CRD"), x, 3)


@lowering(aten.im2col.default)
def im2col(x: Value, *settings: Sequence[int]) -> Value:
    kernel, dilation, padding, stride = (per_axis(each, 2) for each in settings)
    columns = ops.unfold(_as_batch(x, 3), kernel, stride=stride, padding=padding, dilation=dilation)
    return _restored(columns, x, 3)


@lowering(aten.col2im.default)
def col2im(x: Value, shape: Sequence[Size], *settings: Sequence[int]) -> Value:
    kernel, dilation, padding, stride = (per_axis(each, 2) for each in settings)
    columns = _as_batch(wide(x), 2)
    images = ops.fold(columns, shape, kernel, stride=stride, padding=padding, dilation=dilation)
    return _restored(images, x, 2)
