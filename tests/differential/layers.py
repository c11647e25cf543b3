"""The steps that passes look for. A spelled-out one may miss its pattern by one detail."""

from tests.differential.draft import FLOATS, NUMBERS, Unfit
from tests.differential.steps import AT_LEAST_ONE, step

_MATRICES = range(2, 6)


def _rows(d, allowed=FLOATS):
    """An operand, or a new one with the sizes that special kernels take."""
    if d.results and not d.chance(0.25):
        return d.operand(allowed, _MATRICES)
    rows = d.size() if d.chance(0.5) else d.pick(1, 2, 4, 3)
    shape = [d.size(3)] * d.chance(0.3) + [rows, d.fixed(8, 16, 32, 64, 20, 128, 7, 520)]
    return d.fresh(shape, d.dtype(allowed))


def _columns(d):
    return d.size(130) if d.chance(0.4) else d.fixed(8, 16, 32, 64, 40)


def _linear(d, x, columns):
    depth = x.shape[-1]
    if d.chance(0.3):
        w = d.let(f"ops.transpose({d.weights((columns, depth), x.dtype)})")
    else:
        w = d.weights((depth, columns), x.dtype)
    y = d.afford(d.let(f"{x} @ {w}"), depth)
    return d.let(f"{y} + {d.weights((columns,), x.dtype)}") if d.chance(0.5) else y


@step(6)
def linear(d):
    x = _rows(d, NUMBERS if d.chance(0.15) else FLOATS)
    y = _linear(d, x, _columns(d))
    return d.let(f"{y} + {x}") if y.shape == x.shape else y


@step(1)
def large_product(d):
    """With several tiles, a depth worth splitting, or enough rows to pack the other operand for."""
    sides = d.pick((257, 260, 264), (24, 4100, 40), (2050, 32, 48), (1, 2048, 96), (130, 512, 128))
    rows, depth, columns = map(d.fixed, sides)
    x = d.fresh((rows, depth), d.dtype(FLOATS), "grid")
    return d.let(f"{x} @ {d.fresh((depth, columns), x.dtype, 'grid', constant=d.chance(0.5))}")


@step(3)
def product(d):
    x = d.operand(NUMBERS, range(1, 6))
    if x.rank > 1 and d.chance(0.4):
        turned = d.let(f"ops.move_axis({x}, -1, -2)")
        a, b = d.pick((x, turned), (turned, x))
    elif d.chance(0.3):
        a, b = d.fresh((d.size(), x.shape[max(x.rank - 2, 0)]), x.dtype, constant=d.chance(0.5)), x
    else:
        batch = d.broadcastable(x.shape[:-2])
        shape = [x.shape[-1]] if d.chance(0.2) else [*batch, x.shape[-1], d.size(65)]
        a, b = x, d.fresh(shape, x.dtype, constant=d.chance(0.2))
    return d.afford(d.let(f"{a} @ {b}"), a.shape[-1])


@step(3)
def projections(d):
    """Of one value, which may be normalised: a gate and what it gates, or three to be merged."""
    x = _rows(d)
    if d.chance(0.5):
        scale = d.weights(x.shape[-1:], x.dtype)
        x = d.let(f"ops.{d.pick('rms_norm', 'layer_norm')}({x}, {scale})")
    columns = d.fixed(8, 16, 32, 12)
    parts = [_linear(d, x, columns) for _ in range(d.pick(2, 3, 3))]
    if len(parts) == 2:
        return d.let(f"ops.{d.pick('silu', 'relu')}({parts[0]}) * {parts[1]}")
    return d.let(d.pick("{} * {} + {}", "ops.attention({}, {}, {})").format(*parts))


def image(d, allowed=FLOATS):
    x = None if d.chance(0.3) else d.existing(lambda x: 3 <= x.rank <= 5)
    if x is not None:
        return x if x.dtype in allowed else d.cast(x, d.dtype(allowed))
    spatial = [d.size(most) for most in d.pick((17, 17), (12, 33), (300,), (5, 5, 5))]
    return d.fresh([d.pick(1, 2), d.fixed(4, 3, 8, 1, 16, 6, 32), *spatial], d.dtype(allowed))


def window(d, x, *, dilated=True):
    n = x.rank - 2
    kernel = [d.pick(3, 1, 2, 3) for _ in range(n)]
    stride, gap = d.pick(1, 2, 1, [1, 2, 3][:n]), d.pick(1, 1, 1, 2) if dilated else 1
    padding = (
        [(d.below(k), d.below(k)) for k in kernel] if d.chance(0.6) else [k // 2 for k in kernel]
    )
    return kernel, f"stride={stride}, padding={padding}, dilation={gap}"


def _filters(d, x):
    """The groups, and the shape of the weights without the window."""
    channels = x.shape[1]
    if not isinstance(channels, int) or channels == 0:
        raise Unfit
    groups = d.pick(1, 1, channels, 2 - channels % 2)
    each = d.pick(1, 2) if groups == channels > 1 else d.fixed(4, 8, 3, 16, 1, 32)
    return groups, [groups * each, channels // groups]


@step(5)
def convolution(d):
    x = image(d, ("int32",) if d.chance(0.05) else FLOATS)
    (groups, shape), (kernel, options) = _filters(d, x), window(d, x)
    name = "conv_transpose" if d.chance(0.2) else "conv"
    own = shape if name == "conv" else [x.shape[1], shape[0] // groups]
    w = d.weights((*own, *kernel), x.dtype)
    bias = d.weights(shape[:1], x.dtype) if d.chance(0.5) else None
    y = d.let(f"ops.{name}({x}, {w}, {bias}, {options}, groups={groups})")
    d.afford(y, w.value.size // shape[0])
    if x.dtype in FLOATS and d.chance(0.3):
        statistics = (d.weights(shape[:1], x.dtype, "positive") for _ in range(4))
        return d.let("ops.batch_norm({}, {}, {}, {}, {})".format(y, *statistics))
    for _ in range(d.pick(0, 0, 1, 2)):
        y = d.let(f"{y} {d.pick('*', '+')} {d.weights((shape[0], *[1] * len(kernel)), x.dtype)}")
    return y


@step(3)
def pool(d):
    name = d.pick("max_pool", "average_pool", "lp_pool", "max_pool_indices")
    x = image(d, NUMBERS if name.startswith("max") else FLOATS)
    kernel, options = window(d, x)
    options += f", count_padding={d.chance(0.5)}" * (name == "average_pool")
    return d.let(f"ops.{name}({x}, {kernel}, {options}, ceil_mode={d.chance(0.3)})")


def _along(d, x):
    return d.axes(x) if d.chance(0.4) else (x.rank - 1,)


@step(4)
def norm(d):
    x = d.operand(FLOATS, AT_LEAST_ONE)
    axes, name = _along(d, x), d.pick("softmax", "layer_norm", "rms_norm", "softmax", "group_norm")
    if name == "softmax":
        return d.let(f"ops.softmax({x}, {axes}, log={d.chance(0.3)})")
    if name == "group_norm" and x.rank > 2:
        return d.let(f"ops.group_norm({x}, {d.pick(2, 1, 4)})")
    scale = d.weights(d.broadcastable(x.shape), x.dtype) if d.chance(0.5) else None
    return d.let(f"ops.{name.replace('group', 'layer')}({x}, {scale}, axes={axes})")


def _mean(d, x, axes):
    if not d.chance(0.3):
        return d.let(f"ops.reduce_mean({x}, {axes}, keepdims=True)")
    count = " * ".join(x.length(axis) for axis in axes)
    return d.let(f"ops.reduce_sum({x}, {axes}, keepdims=True) / ({count})")


@step(4)
def spelled_norm(d):
    x = d.operand(FLOATS, AT_LEAST_ONE)
    axes, form = _along(d, x), d.pick("layer", "rms", "flax", "tensorflow")
    miss = d.pick(None, None, None, "axes", "other", "factor", "inverse", "tensor")
    mean = None if form == "rms" else _mean(d, x, d.axes(x) if miss == "axes" else axes)
    deviation = x if mean is None else d.let(f"{x} - {mean}")
    if form == "flax":
        square = _mean(d, d.let(f"{x} * {x}"), axes)
        variance = d.let(f"ops.maximum({square} - {mean} * {mean}, 0)")
    else:
        variance = _mean(d, d.let(f"{x if miss == 'other' else deviation} ** 2"), axes)
    variance = f"{variance} * 2" if miss == "factor" else variance
    epsilon = (
        d.weights(x.shape[-1:], x.dtype, "positive") if miss == "tensor" else d.pick(0.1, 1e-5)
    )
    root = d.pick("1 / ops.sqrt({})", "({}) ** -0.5", "ops.sqrt({}) ** -1", "2 / ops.sqrt({})")
    root = "ops.sqrt({})" if miss == "inverse" else root
    factor = d.let(root.format(f"{variance} + {epsilon}"))
    gain = d.partner(x)
    if form == "tensorflow":
        scale = d.let(f"{factor} * {gain}")
        return d.let(f"{x} * {scale} + ({d.partner(x)} - {mean} * {scale})")
    return d.let(
        d.pick("{} * {}", "{} * {} * {}", "{0} * ({1} * {2})").format(deviation, factor, gain)
    )


def _spelled_softmax(d, x, axes, miss=None):
    how = "min" if miss == "peak" else "max"
    shifted = d.let(f"{x} - ops.reduce_{how}({x}, {axes}, keepdims=True)")
    powers = d.let(f"ops.exp({shifted})")
    how, axes = "mean" if miss == "mean" else "sum", d.axes(x) if miss == "axes" else axes
    return shifted, powers, d.let(f"ops.reduce_{how}({powers}, {axes}, keepdims=True)")


@step(3)
def spelled_function(d):
    x = d.operand(FLOATS, AT_LEAST_ONE)
    if d.chance(0.4):
        erf = d.let(f"ops.erf({x} {d.pick('/ 2**0.5', '* 0.5**0.5', '* 0.75', '/ -(2**0.5)')})")
        form = d.pick("0.5 * {0} * (1 + {1})", "{0} * (({1} + 1) / 2)", "{0} * {0} * (1 + {1})")
        return d.let(d.pick(form, form, "{} * (2 + {})", "(1 + {1}) / {0} * 3").format(x, erf))
    parts = _spelled_softmax(d, x, _along(d, x), d.pick(None, None, None, "peak", "mean", "axes"))
    return d.let(d.pick("{1} / {2}", "{0} - ops.log({2})", "{1} / {2}", "{0} / {2}").format(*parts))


def _heads(d, *, grouped):
    q = None if d.chance(0.6) else d.existing(lambda x: x.dtype in FLOATS and 2 <= x.rank <= 4)
    dtype = d.dtype(FLOATS) if q is None else q.dtype
    kind = d.pick("grid", "weights")
    if q is None:
        queries = d.size(130) if d.chance(0.6) else d.pick(1, 2, 4)
        batch = d.pick([2], [], [1, 4], [2, 2], [1, 1])
        q = d.fresh([*batch, queries, d.pick(8, 16, 32, 64, 4, 5, 24, 80, 128, 264)], dtype, kind)
    *batch, _, depth = q.shape
    if d.chance(0.15):
        return q, q, q
    if batch and d.chance(0.3):
        batch[-1] = 2 if grouped and batch[-1] == 4 else 1
    keys = d.size(1100)
    k = d.fresh([*batch, keys, depth], dtype, kind, constant=d.chance(0.1))
    return q, k, d.fresh([*batch, keys, d.pick(depth, depth, depth, 8, 3)], dtype)


def _mask(d, q, k, dtype):
    return d.fresh(d.broadcastable((*q.shape[:-1], k.shape[-2])), dtype, constant=d.chance(0.2))


def _affordable(d, y, q, k):
    if d.largest(q.value.size * k.shape[-2]) > 1 << 22:
        raise Unfit
    return d.afford(y, k.shape[-2])


@step(3)
def attention(d):
    q, k, v = _heads(d, grouped=True)
    masks = [_mask(d, q, k, d.pick("bool", q.dtype)) for _ in range(d.pick(0, 1, 0, 2))]
    options = f"causal={d.chance(0.4)}, softcap={d.pick(0, 0, 0, 5)}, scale={d.pick(None, 0.25)}"
    y = d.let(f"ops.attention({', '.join(map(str, (q, k, v, *masks)))}, {options})")
    return _affordable(d, y, q, k)


@step(4)
def spelled_attention(d):
    q, k, v = _heads(d, grouped=False)
    scaled = d.pick("{}", "{}", "({} * 0.25)", "({} / 3)").format(q)
    scores = d.let(f"{scaled} @ ops.move_axis({d.pick('{}', '{} * 0.5').format(k)}, -1, -2)")
    if q.dtype != "float32" and d.chance(0.3):
        scores = d.cast(scores, "float32")
    for _ in range(d.pick(1, 0, 2, 3)):
        form = d.pick(
            *("{} * 0.25", "{} / 4", "{} + {bias}", "ops.where({mask}, {}, -inf)", "ops.tanh({})"),
            *("ops.where({mask}, -1e4, {})", "{bias} - {}", "{0} * 0.1 * {0}", "{} / {bias}"),
        )
        names = {"bias": scores.dtype, "mask": "bool"}
        others = {name: _mask(d, q, k, dtype) for name, dtype in names.items() if name in form}
        scores = d.let(form.format(scores, **others))
    if d.chance(0.25):
        weights = d.let("{1} / {2}".format(*_spelled_softmax(d, scores, (scores.rank - 1,))))
    else:
        weights = d.let(f"ops.softmax({scores}, {d.pick(-1, -1, -1, -1, -2)})")
    if d.chance(0.25):
        weights = d.let(f"ops.where(ops.is_nan({weights}), {d.pick(0, 0, 1)}, {weights})")
    return _affordable(d, d.let(f"{d.cast(weights, v.dtype)} @ {v}"), q, k)


def _parameters(d, shape, dtype, codes):
    """A scale and a zero point, as source."""
    constant = not d.chance(0.2)
    if d.chance(0.4):
        scale = d.let(f"ops.full(g.graph, (), {d.pick(0.03125, 0.5)}, {dtype!r})")
    else:
        scale = d.fresh(shape, dtype, "scale", constant=constant)
    zero = None if d.chance(0.3) else d.fresh(shape, codes, "normal", constant=constant)
    return scale, zero


def _dequantised(d, shape, per, dtype):
    codes = d.pick("int8", "uint8")
    w = d.weights(shape, codes, "normal")
    return d.let("ops.dequantize({}, {}, {})".format(w, *_parameters(d, per, dtype, codes)))


def _requantised(d, x):
    codes = d.pick("uint8", "int8")
    if d.chance(0.2):
        return d.let(f"ops.dequantize(*ops.dynamic_quantize({x}, {codes!r}))")
    scale, zero = _parameters(d, (), x.dtype, codes)
    y = d.let(f"ops.quantize({x}, {scale}, {zero}, {codes!r})")
    return d.let(f"ops.dequantize({y}, {scale}, {zero})")


@step(4)
def quantised_product(d):
    x, columns = _rows(d), _columns(d)
    depth, way = x.shape[-1], d.pick("both", "weights", "both", "nibbles", "integer")
    if way == "integer":
        types = d.pick("int8", "uint8"), d.pick("int8", "uint8")
        a = d.fresh(x.shape, types[0], "normal")
        b = d.weights((depth, columns), types[1], "normal")
        zeros = [d.weights(s, t, "normal") for s, t in zip(((), (columns,)), types, strict=True)]
        return d.afford(d.let(f"ops.matmul_integer({a}, {b}, *{zeros[: d.below(3)]})"), depth)
    if way == "nibbles" and isinstance(depth, int) and depth % 8 == 0:
        block = d.pick(*(size for size in (8, 16, 32) if depth % size == 0))
        words = d.weights((columns, depth // 2), d.pick("uint8", "int8"), "normal")
        scale = d.weights((columns, depth // block), x.dtype, "scale")
        w = d.let(f"ops.dequantize(ops.unpack_bits({words}, 4), {scale}, block=(1, {block}))")
        return d.afford(d.let(f"{x} @ ops.transpose({w})"), depth)
    x, per = (
        _requantised(d, x) if way == "both" else x,
        d.pick((), (columns,), (columns,), (depth, 1)),
    )
    parts = [_dequantised(d, (depth, columns), per, x.dtype) for _ in range(d.pick(1, 1, 1, 3))]
    return d.afford(d.let(" + ".join(f"{x} @ {w}" for w in parts)), depth)


@step(2)
def quantised_convolution(d):
    x = _requantised(d, image(d))
    (groups, shape), (kernel, options) = _filters(d, x), window(d, x)
    per = d.pick((), (shape[0], *[1] * (x.rank - 1)))
    w = _dequantised(d, (*shape, *kernel), per, x.dtype)
    y = d.let(f"ops.conv({x}, {w}, {options}, groups={groups})")
    return d.afford(y, w.value.size // shape[0])
