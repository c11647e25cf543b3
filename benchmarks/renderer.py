"""What the upscaler adds to a renderer's frame, recorded into it or by way of NumPy."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import slangpy as spy
from PIL import Image

import anygpu
from anygpu import graphics
from benchmarks.frames import MOST_LEVELS, UPSCALER, milliseconds, scene
from benchmarks.models import Array
from benchmarks.timing import MEASURED_SECONDS, WARM_UP_SECONDS

FRAMES_A_ROUND = 16  # submitted without waiting, as a renderer keeps the GPU busy
# The title, the textures' format, and whether anygpu calls Vulkan itself.
ROUTES = [
    ("Recorded, RGBA8", "rgba8_unorm", True),
    ("Recorded, BGRA8", "bgra8_unorm", True),
    ("Recorded, RGBA16F", "rgba16_float", True),
    ("Recorded, RGBA8, portable kernels through SlangPy", "rgba8_unorm", False),
]


def to_texels(rgba: Array, format: str) -> Array:
    if format == "rgba16_float":
        return (rgba / 255).astype(np.float16)
    return np.ascontiguousarray(rgba[..., [2, 1, 0, 3]] if format.startswith("bgra") else rgba)


def to_levels(texels: Array, format: str) -> Array:
    if format == "rgba16_float":
        return texels.astype(np.float32).clip(0, 1) * 255
    return to_texels(texels, format).astype(np.float32)


class Frames:
    def __init__(self, device: spy.Device, size: tuple[int, int], format: str) -> None:
        self.device, self.format = device, format
        self.small, self.large = (
            device.create_texture(
                format=spy.Format[format],
                width=size[0] * scale,
                height=size[1] * scale,
                usage=spy.TextureUsage.render_target | spy.TextureUsage.shader_resource,
            )
            for scale in (1, 2)
        )

    def submit(self, record: Callable[[Any], None]) -> float:
        """The host's seconds for a frame. SlangPy fills its command buffer in `finish`."""
        start = time.perf_counter()
        record(encoder := self.device.create_command_encoder())
        self.device.submit_command_buffer(encoder.finish())
        return time.perf_counter() - start

    def round(self, record: Callable[[Any], None]) -> list[tuple[float, float]]:
        """What `record` adds to each frame, against an empty one after it: GPU and host seconds."""
        queries = self.device.create_query_pool(spy.QueryType.timestamp, 4 * FRAMES_A_ROUND)
        numbers = itertools.count()

        def stamped(work: Callable[[Any], object], encoder: Any) -> None:
            encoder.write_timestamp(queries, next(numbers))
            work(encoder)
            encoder.write_timestamp(queries, next(numbers))

        full, empty = (functools.partial(stamped, work) for work in (record, id))
        host = [self.submit(full) - self.submit(empty) for _ in range(FRAMES_A_ROUND)]
        self.device.wait()
        stamps = np.array(queries.get_timestamp_results(0, 4 * FRAMES_A_ROUND))
        return list(zip(stamps[1::4] - stamps[::4], host, strict=True))

    def times(self, record: Callable[[Any], None]) -> list[float]:
        """The median milliseconds of the GPU and the host, after a warm-up."""
        for seconds in (WARM_UP_SECONDS, MEASURED_SECONDS):
            deadline, pairs = time.perf_counter() + seconds, self.round(record)
            while time.perf_counter() < deadline:
                pairs += self.round(record)
        return [1e3 * statistics.median(side) for side in zip(*pairs, strict=True)]

    def levels_off(self, run: Callable[[], object], pairs: list[tuple[Array, Array]]) -> float:
        worst = 0.0
        for given, expected in pairs:
            self.small.copy_from_numpy(to_texels(given, self.format))
            run()
            result = to_levels(self.large.to_numpy(), self.format)
            worst = max(worst, np.abs(result - expected).max())
        return worst


def references(size: tuple[int, int]) -> list[tuple[Array, Array]]:
    """Two frames, so that a stale result fails, each with the CPU's result."""
    session = anygpu.Session(UPSCALER, "cpu")
    pairs = []
    for seed in (3, 20):
        small = Image.fromarray(scene(seed)).resize(size)
        large = session.run({"image": small}, outputs={"upscaled": "image"})["upscaled"]
        pairs.append((np.array(small.convert("RGBA")), np.array(large.convert("RGBA"))))
    return pairs


def recorded(frames: Frames, native: bool, pairs: list[tuple[Array, Array]]) -> list[float]:
    with graphics.SlangPyDevice(frames.device, native=native) as gpu:
        upscale = gpu.prepare(
            anygpu.Session(UPSCALER, gpu, "fp16", fallback=False),
            {"image": gpu.wrap_texture(frames.small)},
            {"upscaled": gpu.wrap_texture(frames.large)},
        )
        off = frames.levels_off(lambda: frames.submit(upscale.record), pairs)
        return [*frames.times(upscale.record), off]


def through_numpy(frames: Frames, api: str, pairs: list[tuple[Array, Array]]) -> list[float]:
    """The host waits for all of it, so this is all host time."""
    session = anygpu.Session(UPSCALER, api, "fp16", fallback=False)
    height, width = frames.large.height, frames.large.width
    pixels = np.empty((height, width, 4), np.uint8)
    target = anygpu.VideoFrame(pixels, width, height, "rgba")

    def run() -> None:
        small = frames.small.to_numpy()
        source = anygpu.VideoFrame(small, width // 2, height // 2, "rgbx")
        session.run({"image": source}, outputs={"upscaled": target})
        frames.large.copy_from_numpy(pixels)
        frames.device.wait()

    off = frames.levels_off(run, pairs)
    return [milliseconds(run), off]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.renderer", description=__doc__)
    parser.add_argument("--api", default="vulkan", choices=["vulkan", "d3d12", "metal"])
    parser.add_argument("--size", type=int, nargs=2, default=(960, 540), metavar=("W", "H"))
    options = parser.parse_args(arguments)
    device = spy.Device(
        spy.DeviceType[options.api], enable_rhi_validation=False, enable_hot_reload=False
    )
    size = width, height = options.size[0], options.size[1]
    pairs, errors = references(size), []
    print(f"{device.info.adapter_name}, {device.info.api_name}\n")
    print(f"| {width}×{height} to {2 * width}×{2 * height} | GPU, ms | Host, ms | Levels off |")
    print("|---|--:|--:|--:|")
    for title, format, native in ROUTES:
        gpu, host, off = recorded(Frames(device, size, format), native, pairs)
        print(f"| {title} | {gpu:.3f} | {host:.3f} | {off:.1f} |", flush=True)
        errors.append(off)
    host, off = through_numpy(Frames(device, size, "rgba8_unorm"), options.api, pairs)
    print(f"| Through NumPy, RGBA8 | – | {host:.2f} | {off:.1f} |")
    return int(not all(error <= MOST_LEVELS for error in (*errors, off)))


if __name__ == "__main__":
    raise SystemExit(main())
