"""Pictures into a model's input: tables that the host makes from sizes, and the graph on them.

The pixels go to the device as they lie. Tables say where each one is, so one graph serves every
size, pitch, crop and order of channels, also within a batch, and a new one compiles nothing.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygpu import ops
from anygpu.errors import InputError, TooLarge
from anygpu.images import colour
from anygpu.images.convention import Convention
from anygpu.images.picture import Picture
from anygpu.images.placement import Placement
from anygpu.images.taps import Taps, taps_of
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Value
from anygpu.ops import indexing, resampling

_MOST_ELEMENTS = 2**31 - 1


class Intake(NamedTuple):
    """All that the graph depends on, apart from the convention."""

    dtype: dtypes.DType
    has_chroma: bool
    resizes: bool


class _Plane(NamedTuple):
    """Pixels as a run of memory, with the place of the first and the steps along each axis."""

    memory: Array
    start: int
    steps: tuple[int, ...]


def _plane(pixels: Array) -> _Plane:
    if not pixels.flags.c_contiguous:
        steps = tuple(stride // pixels.itemsize for stride in pixels.strides)
        reaches = [step * (size - 1) for step, size in zip(steps, pixels.shape, strict=True)]
        length = sum(map(abs, reaches)) + 1
        if length <= 2 * pixels.size:  # or else packing it saves more than it costs
            forwards = pixels[tuple(slice(None, None, -1 if x < 0 else 1) for x in steps)]
            memory = np.lib.stride_tricks.as_strided(forwards, (length,), (pixels.itemsize,))
            return _Plane(memory, -sum(reach for reach in reaches if reach < 0), steps)
    _, width, depth = pixels.shape
    return _Plane(np.ascontiguousarray(pixels).reshape(-1), 0, (width * depth, depth, 1))


def _stacked(tables: Sequence[Array], mode: str = "edge") -> Array:
    """Pad each to the largest. Positions repeat their last, and weights get zeros."""
    if len(tables) == 1:
        return tables[0][None]
    longest = max(table.shape[-1] for table in tables)
    stack = np.zeros((len(tables), *tables[0].shape[:-1], longest), tables[0].dtype)
    for row, table in zip(stack, tables, strict=True):
        if mode == "edge":
            row[...] = table[..., -1:]
        row[..., : table.shape[-1]] = table
    return stack


def _addresses(
    prefix: str,
    arrays: Sequence[Array],
    rows: Sequence[Array],
    columns: Sequence[Array],
    channels: Sequence[Sequence[int]],
) -> dict[str, Array]:
    """An element's place in `memory` is the sum of its row's, its column's and its channel's."""
    planes = [_plane(array) for array in arrays]
    memories = [plane.memory for plane in planes]
    if (total := sum(map(len, memories))) > _MOST_ELEMENTS:
        raise TooLarge(f"the pictures have {total:,} bytes, and a run takes {_MOST_ELEMENTS:,}")
    tables: tuple[list[Array], ...] = [], [], []
    before = 0
    for (memory, start, steps), *positions in zip(planes, rows, columns, channels, strict=True):
        for table, step, position in zip(tables, steps, positions, strict=True):
            table.append(np.asarray(position, np.int32) * step)
        tables[0][-1] += before + start
        before += len(memory)
    named = zip(("rows", "columns", "channels"), tables, strict=True)
    memory = memories[0] if len(memories) == 1 else np.concatenate(memories)
    return {f"{prefix}memory": memory} | {prefix + name: _stacked(x) for name, x in named}


def _covered(taps: Taps) -> Array:
    return np.arange(taps.first[0], taps.first[-1] + taps.weights.shape[1], dtype=np.int32)


def placing(
    placements: Sequence[Placement], convention: Convention
) -> tuple[dict[str, Array], list[Array], list[Array]]:
    """The tables for resizing and for bars, and each picture's rows and columns to load."""
    filter = convention.format.filter
    across, down = ([taps_of(each, axis, filter) for each in placements] for axis in (0, 1))
    resizes = any(taps.weights.shape[1] > 1 for taps in (*across, *down))
    result: dict[str, Array] = {}
    if resizes:
        columns, rows = ([_covered(taps) for taps in side] for side in (across, down))
        for name, side in (("across", across), ("down", down)):
            result[f"first_{name}"] = _stacked([taps.first - taps.first[0] for taps in side])
            result[f"weights_{name}"] = _stacked([taps.weights for taps in side], "zero")
    else:
        columns, rows = ([taps.first for taps in side] for side in (across, down))
    if convention.format.fit == "letterbox":
        result["inside_across"] = _stacked([taps.inside for taps in across])
        result["inside_down"] = _stacked([taps.inside for taps in down])
    return result, rows, columns


def tables(
    pictures: Sequence[Picture], placements: Sequence[Placement], convention: Convention
) -> tuple[Intake, dict[str, Array]]:
    """The placements have one input size."""
    result, rows, columns = placing(placements, convention)
    if convention.count == 4:
        result["least_alpha"] = np.array([255 * (x.order[3] is None) for x in pictures], np.float32)

    wanted = loaded_channels(convention)
    channels = [[picture.order[place] or 0 for place in wanted] for picture in pictures]
    result |= _addresses("", [picture.pixels for picture in pictures], rows, columns, channels)

    chromas = [picture.chroma for picture in pictures if picture.chroma is not None]
    if chromas and len(chromas) < len(pictures):
        raise InputError("a list cannot mix NV12 frames with other pictures")
    if chromas:
        rows, columns = ([positions // 2 for positions in side] for side in (rows, columns))
        result |= _addresses("chroma_", chromas, rows, columns, [(0, 1)] * len(chromas))
        matrices = [x.to_rgb for x in pictures if x.to_rgb is not None]
        result["to_rgb"] = np.stack(matrices).take(wanted, axis=1, mode="clip")
    return Intake(result["memory"].dtype, bool(chromas), "first_down" in result), result


def loaded_channels(convention: Convention) -> list[int]:
    """The places in RGBA of the channels to load."""
    letters = "rgb" if convention.channels == "grey" else convention.channels
    return ["rgba".index(letter) for letter in letters]


def dimensions(intake: Intake, convention: Convention, name: str) -> dict[str, list[Hashable]]:
    """For each axis of each table: its size if that is fixed, or else a label."""
    axes, loaded = convention.axes, len(loaded_channels(convention))
    # The tiles at the edges are smaller than the others.
    wide, high = (convention.format.fit != "tile" and convention.format.size) or (None, None)
    batch = axes.batch or f"{name} batch"
    width = axes.width or wide or f"{name} width"
    height = axes.height or high or f"{name} height"
    rows: list[Hashable] = [batch, f"{name} rows" if intake.resizes else height]
    columns: list[Hashable] = [batch, f"{name} columns" if intake.resizes else width]
    return {
        "memory": [None],
        "rows": rows,
        "columns": columns,
        "channels": [batch, loaded],
        "chroma_memory": [None],
        "chroma_rows": rows,
        "chroma_columns": columns,
        "chroma_channels": [batch, 2],
        "to_rgb": [batch, loaded, 4],
        "first_across": [batch, width],
        "first_down": [batch, height],
        "weights_across": [batch, width, None],
        "weights_down": [batch, height, None],
        "inside_across": [batch, width],
        "inside_down": [batch, height],
        "least_alpha": [batch],
    }


def _load(tables: Mapping[str, Value], prefix: str) -> Value:
    rows, columns, channels = (tables[prefix + name] for name in ("rows", "columns", "channels"))
    places = rows[:, :, None, None] + columns[:, None, :, None] + channels[:, None, None]
    return ops.cast(indexing.take(tables[f"{prefix}memory"], places, 0), dtypes.float32)


def to_tensor(intake: Intake, convention: Convention, tables: Mapping[str, Value]) -> Value:
    levels = _load(tables, "")
    if intake.has_chroma:
        chroma, matrix = _load(tables, "chroma_"), tables["to_rgb"][:, None, None]
        levels = ops.clip(colour.mixed([levels, chroma[..., :1], chroma[..., 1:]], matrix), 0, 255)
    return from_levels(levels, convention, tables)


def from_levels(
    levels: Value, convention: Convention, tables: Mapping[str, Value], bounded: bool = True
) -> Value:
    """`levels` are the loaded [batch, rows, columns, channels], within 0 to 255 if `bounded`."""
    if convention.channels == "grey" and levels.shape[-1] == 3:
        levels = colour.to_grey(levels)
    if "first_down" in tables:
        for axis, way in ((2, "across"), (1, "down")):
            taps = tables[f"first_{way}"], tables[f"weights_{way}"]
            levels = resampling.resample(levels, *taps, axis)
            levels = ops.clip(levels, 0, 255) if bounded else levels  # after each, like Pillow
    constant = levels.graph.constant
    if convention.format.fit == "letterbox":
        inside = tables["inside_down"][:, :, None, None] * tables["inside_across"][:, None, :, None]
        fill = np.append(np.broadcast_to(convention.format.fill, 3), 255)[
            loaded_channels(convention)
        ]
        fill = fill @ colour.LUMA[:, None] if convention.channels == "grey" else fill
        levels = ops.where(inside > 0, levels, constant(fill, dtypes.float32))
    if convention.count == 4 and "least_alpha" in tables:
        least = tables["least_alpha"][:, None, None, None] * constant([0, 0, 0, 1], dtypes.float32)
        levels = ops.maximum(levels, least)
    if convention.linear:
        levels = colour.to_linear(levels)

    scale, bias = map(constant, convention.scale_and_bias)
    values = levels * scale + bias
    if convention.dtype not in dtypes.FLOATS:
        limits = np.iinfo(convention.dtype)
        values = ops.clip(ops.rint(values), float(limits.min), float(limits.max))
    values = ops.cast(values, convention.dtype)
    values = values if convention.axes.channels_last else ops.transpose(values, (0, 3, 1, 2))
    return values if convention.axes.batched else values[0]
