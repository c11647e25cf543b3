"""Resampling, and the suppression of boxes."""

from tests.differential.draft import FLOATS, Unfit
from tests.differential.layers import image
from tests.differential.steps import step


def _filled(x):
    if 0 in x.shape:
        raise Unfit
    return x


@step(2)
def resize(d):
    x = _filled(image(d))
    scales = [d.pick(2, 0.5, 1.5, 3, 1) for _ in x.shape[2:]]
    mode = d.pick("linear", "nearest", "linear", "cubic")
    coordinates = d.pick("half_pixel", "asymmetric", "align_corners")
    antialias = mode != "nearest" and d.chance(0.25)
    return d.let(f"ops.resize({x}, {scales=}, {mode=}, {coordinates=}, {antialias=})")


@step(2)
def resample(d):
    """As pictures are brought to a model's size."""
    x = d.existing(lambda x: x.rank == 4 and x.shape[3] in (1, 2, 3, 4))
    x = x or d.fresh([d.size(3), d.size(33), d.size(33), d.pick(3, 1, 4)], "float32")
    x, axis = d.cast(_filled(x), "float32"), d.pick(1, 2)
    shape = [x.shape[0], d.size(65)]
    first = d.let(f"ops.mod({d.fresh(shape, 'int32', 'normal')}, {x.length(axis)})")
    weights = d.fresh([*shape, d.pick(2, 1, 4, 7)], "float32")
    return d.let(f"resample({x}, {first}, {weights}, {axis})")


@step(1)
def grid_sample(d):
    x = _filled(image(d))
    points = [d.size(8) for _ in x.shape[2:]]
    grid = d.fresh([x.shape[0], *points, len(points)], x.dtype, d.pick("weights", "grid"))
    mode = d.pick("linear", "nearest", "cubic") if x.rank < 5 else "linear"
    padding, align_corners = d.pick("zeros", "border", "reflection"), d.chance(0.5)
    return d.let(f"ops.grid_sample({x}, {grid}, {mode=}, {padding=}, {align_corners=})")


@step(3)
def suppress(d):
    """The corners lie on a grid, so that overlaps often meet the threshold exactly."""
    scores = _filled(d.operand(FLOATS, range(2, 3)))
    if d.largest(scores.shape[1]) > 1100:
        raise Unfit
    low, sides = (d.fresh([*scores.shape, 2], "int8", "grid") for _ in range(2))
    boxes = d.let(f"ops.cast(ops.concat([{low}, {low} + ops.absolute({sides})], 2), 'float32') / 4")
    if d.chance(0.5):
        order = d.let(f"ops.argsort({scores}, 1, descending=True)[..., None]")
        boxes = d.let(f"ops.gather_elements({boxes}, ops.broadcast_to({order}, {boxes}.shape), 1)")
    threshold, limit = d.pick(0.5, 0.25, 0, 0.1), d.pick(1000, 3, 1, 40, 0)
    scalars = f"g.graph.constant({threshold}), g.graph.constant({limit})"
    kept = d.let(f"suppress_sorted({boxes}, {scores} > {d.pick(-1, 0)}, {scalars})")
    return d.let(f"ops.where({kept}, {scores}, 0)") if d.chance(0.5) else kept
