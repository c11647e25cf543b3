"""Steps that call the library's composite operators, which make long chains of views."""

from tests.differential.draft import FLOATS, NUMBERS, Unfit
from tests.differential.layers import image, window
from tests.differential.steps import AT_LEAST_ONE, step


@step(2)
def einsum(d):
    x = d.operand(NUMBERS, range(1, 5))
    own = "abcd"[: x.rank]
    shared = [own[axis] for axis in d.axes(x)][:: d.pick(1, -1)]
    y = d.fresh([*(x.shape[own.index(a)] for a in shared), d.size(17)], x.dtype)
    kept = [a for a in f"z{own}" if d.chance(0.4 if a in shared else 0.85)][:: d.pick(1, -1)]
    equation = f"{own},{''.join(shared)}z->{''.join(kept)}"
    return d.let(f"ops.einsum({equation!r}, {x}, {y})")


@step(2)
def rearrange(d):
    x = image(d, NUMBERS)
    if x.rank == 4 and d.chance(0.6):
        name = d.pick("depth_to_space", "space_to_depth")
        return d.let(f"ops.{name}({x}, 2, order={d.pick('DCR', 'CRD')!r})")
    return d.let("ops.unfold({}, {}, {})".format(x, *window(d, x)))


@step(1)
def rotate(d):
    x = d.operand(FLOATS, range(2, 5))
    if not isinstance(x.shape[-1], int) or x.shape[-1] < 2:
        raise Unfit
    shape = (x.shape[-2], max(x.shape[-1] // d.pick(2, 2, 4), 1))
    cos, sin = d.weights(shape, x.dtype), d.weights(shape, x.dtype)
    return d.let(f"ops.rotary_embedding({x}, {cos}, {sin}, interleaved={d.chance(0.5)})")


@step(1)
def gradient(d):
    x = image(d)
    (kernel, options), name = window(d, x), d.pick("max_pool", "average_pool")
    y = d.let(f"ops.{name}({x}, {kernel}, {options})")
    return d.let(f"ops.{name}_grad({y}, {x}, {kernel}, {options})")


@step(2)
def miscellany(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    forms = [f"ops.stack([{x}, {x}[::-1]], {d.axis(x)})"]
    forms += [f"ops.fill_diagonals({x}, 0, {d.pick(1, 0, -1)})"] * (x.rank > 1)
    if x.dtype in FLOATS:
        forms += [f"ops.lp_normalize({x}, {d.axes(x)})", f"ops.gelu({x}, approximate=True)"]
        forms += [f"ops.local_response_norm({x}, 3, alpha=0.5)"]
        forms += [f"ops.hardmax({x}, {d.axes(x)})"]
    elif x.dtype != "bool":
        forms += [f"ops.{name}({x}, {d.pick(4, 2)})" for name in ("pack_bits", "unpack_bits")]
        forms += [f"ops.bit_count({x})", f"ops.one_hot({x} % 5, 5, axis={d.pick(-1, 0)})"]
    return d.let(d.pick(*forms))
