"""From a decoded 1080p frame to ResNet-50's answer, and what chaining two sessions saves."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import anygpu
from benchmarks.models import Array, relative_error
from benchmarks.prepare import model_and_inputs
from benchmarks.timing import repeat, timed

WIDTH, HEIGHT, SIDE = 1920, 1080, 224
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TOLERANCE, MOST_LEVELS = 2e-2, 2
UPSCALER = Path(__file__).parents[1] / "examples" / "upscaler.onnx"


def scene(seed: int) -> Array:
    """Patches of colour, since noise would shrink to the same grey for every seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9 * seed, 16 * seed, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((WIDTH, HEIGHT)))


def as_bgra(rgb: Array) -> tuple[Any, Array]:
    data = Image.fromarray(rgb).tobytes("raw", "BGRX")
    return anygpu.VideoFrame(data, WIDTH, HEIGHT, "bgrx"), rgb


def as_nv12(rgb: Array) -> tuple[Any, Array]:
    planes = np.array(Image.fromarray(rgb).convert("YCbCr"))
    chroma = planes[::2, ::2, 1:].copy()
    planes[..., 1:] = chroma.repeat(2, 0).repeat(2, 1)
    data = planes[..., 0].tobytes() + chroma.tobytes()
    frame = anygpu.VideoFrame(data, WIDTH, HEIGHT, "nv12", matrix="bt601", full_range=True)
    return frame, np.asarray(Image.frombytes("YCbCr", (WIDTH, HEIGHT), planes).convert("RGB"))


# Each gives the frame in its form, and the RGB that this holds.
FORMS: dict[str, Callable[[Array], tuple[Any, Array]]] = {
    "An RGB array": lambda rgb: (rgb, rgb),
    "A BGRA frame": as_bgra,
    "An NV12 frame": as_nv12,
    "A Pillow image": lambda rgb: (Image.fromarray(rgb), rgb),
}


def on_host(rgb: Array) -> Array:
    small = Image.fromarray(rgb).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    values = (np.asarray(small, np.float32) / 255 - MEAN) / STD
    return np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float16)


def milliseconds(work: Callable[[], Any]) -> float:
    return repeat(lambda: timed(work)[0]).median_ms


def classification(device: anygpu.Device, folder: str) -> bool:
    """Returns whether each conversion is Pillow's, and each answer that of its conversion."""
    path, example = model_and_inputs("resnet50-1", folder)
    [name], frames = example, [scene(1), scene(20)]
    session = anygpu.Session(
        path, device, fallback=False, images=anygpu.ImageFormat(mean=MEAN, std=STD)
    )

    def answer(given: Any) -> Array:
        logits: Array = session.run({name: given})["output"]
        return logits

    answers = [answer(on_host(frame)) for frame in frames]
    assert relative_error(*answers) > 10 * TOLERANCE, "a stale result would pass"
    usual, right = milliseconds(lambda: answer(on_host(frames[0]))), True
    print("| A 1080p frame to ResNet-50's answer | ms | Times as fast | Levels off |")
    print(f"|---|--:|--:|--:|\n| Pillow and NumPy, then the session | {usual:.2f} | | |")
    for title, form in FORMS.items():
        pairs, levels = [form(frame) for frame in frames], 0.0
        time = milliseconds(functools.partial(answer, pairs[0][0]))
        for given, rgb in pairs:
            seen = session.preprocess({name: given})[name]
            levels = max(levels, np.abs((seen - on_host(rgb)) * STD[:, None, None]).max() * 255)
            right &= (
                levels <= MOST_LEVELS and relative_error(answer(given), answer(seen)) < TOLERANCE
            )
        print(f"| {title} | {time:.2f} | {usual / time:.1f} | {levels:.1f} |")
    return right


def chaining(device: anygpu.Device) -> bool:
    first, second = (anygpu.Session(UPSCALER, device, "fp16", fallback=False) for _ in range(2))
    small = np.ascontiguousarray(scene(20)[::4, ::4])

    def twice(way: str) -> Array:
        between = first.run({"image": small}, outputs={"upscaled": way})["upscaled"]
        pixels: Array = second.run({"image": between}, outputs={"upscaled": "pixels"})["upscaled"]
        return pixels

    print("\n| Two upscalers, 270p to 1080p | ms |\n|---|--:|")
    for title, way in {"By way of the host": "array", "Chained on the device": "tensor"}.items():
        print(f"| {title} | {milliseconds(functools.partial(twice, way)):.2f} |")
    return bool(np.array_equal(twice("array"), twice("tensor")))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frames", description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--keep", metavar="FOLDER", help="keep and reuse the model there")
    options = parser.parse_args()
    device = anygpu.Device(options.device)
    print(f"{device.info.name}, {device.info.driver}\n")
    with tempfile.TemporaryDirectory() as folder:
        right = [classification(device, options.keep or folder), chaining(device)]
    return 0 if all(right) else 1


if __name__ == "__main__":
    raise SystemExit(main())
