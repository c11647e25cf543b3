"""Train the 2× upscaler that anygpu ships, and export it to ONNX.

Needs torch, onnxscript and scikit-image, whose wheel holds the photos.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import skimage.data
import torch
from PIL import Image
from torch import nn

import anygpu.torch

SCALE = 2
BATCH = 16
PATCH = 32
LEARNING_RATE = 2e-3

# None has a known copyright restriction. README.md, beside this file, credits them.
COLOUR_PHOTOS = ("astronaut", "coffee", "rocket", "immunohistochemistry")
GREY_PHOTOS = ("camera", "brick", "grass", "gravel")
HELD_OUT_PHOTO = "chelsea"

Pair = tuple[torch.Tensor, torch.Tensor]


class Upscaler(nn.Module):
    """Four convolutions at the low resolution predict what repeating each pixel gets wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.detail = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 24, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(24, 3 * SCALE**2, 3, padding=1),
            nn.PixelShuffle(SCALE),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.detail(image - 0.5) + nn.functional.interpolate(image, scale_factor=SCALE)


def load_photo(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def to_tensor(photo: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255


def small_and_large(photo: Image.Image) -> tuple[Image.Image, Image.Image]:
    """Return the photo at half size, and the crop of it that a perfect upscaler would give."""
    width, height = photo.width // SCALE, photo.height // SCALE
    large = photo.crop((0, 0, width * SCALE, height * SCALE))
    return large.resize((width, height), Image.Resampling.BICUBIC), large


def training_pairs() -> list[Pair]:
    pairs = []
    # Colour photos count twice, because a grey one says nothing about edges between colours.
    for name in 2 * COLOUR_PHOTOS + GREY_PHOTOS:
        photo = load_photo(name)
        for zoom in (1.0, 0.8, 0.6):
            size = round(photo.width * zoom), round(photo.height * zoom)
            small, large = small_and_large(photo.resize(size, Image.Resampling.LANCZOS))
            pairs.append((to_tensor(small), to_tensor(large)))
    return pairs


def random_patch(pairs: list[Pair], random: np.random.Generator) -> Pair:
    """Cut matching patches from a pair, then turn, mirror and recolour both alike."""
    small, large = pairs[random.integers(len(pairs))]
    top, left = (random.integers(size - PATCH + 1) for size in small.shape[1:])
    channels = random.permutation(3).tolist()
    turns, mirror = random.integers(4), random.integers(2)

    def cut(photo: torch.Tensor, scale: int) -> torch.Tensor:
        patch = photo.narrow(1, top * scale, PATCH * scale).narrow(2, left * scale, PATCH * scale)
        patch = patch[channels].rot90(turns, (1, 2))
        return patch.flip(2) if mirror else patch

    return cut(small, 1), cut(large, SCALE)


def train(steps: int, seed: int, device: str) -> Upscaler:
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    pairs = training_pairs()
    model = Upscaler().to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, total_steps=steps, pct_start=0.05
    )
    for step in range(1, steps + 1):
        patches = [random_patch(pairs, random) for _ in range(BATCH)]
        small, large = (torch.stack(side).to(device) for side in zip(*patches, strict=True))
        loss = nn.functional.l1_loss(model(small), large)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.5f}", flush=True)
    return model.to("cpu", memory_format=torch.contiguous_format).eval()


def psnr(image: torch.Tensor, reference: torch.Tensor) -> float:
    """Return the peak signal-to-noise ratio in dB, over RGB, after rounding to 8 bits."""
    rounded = (image.clamp(0, 1) * 255).round() / 255
    return -10 * nn.functional.mse_loss(rounded, reference).log10().item()


@torch.no_grad()
def evaluate(model: Upscaler) -> None:
    small, large = small_and_large(load_photo(HELD_OUT_PHOTO))
    ours = psnr(model(to_tensor(small)[None])[0], to_tensor(large))
    bicubic = psnr(to_tensor(small.resize(large.size, Image.Resampling.BICUBIC)), to_tensor(large))
    print(f"PSNR on {HELD_OUT_PHOTO}: {ours:.2f} dB, against {bicubic:.2f} dB for bicubic")


def export(model: Upscaler, path: Path) -> None:
    program = torch.onnx.export(
        model,
        (torch.zeros(2, 3, 16, 24),),
        input_names=["image"],
        output_names=["upscaled"],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        opset_version=18,
        verbose=False,
    )
    proto = program.model_proto
    graph = proto.graph
    # The exporter notes stack traces, and so this machine's paths, all over the graph.
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    for value in (*graph.input, *graph.output):
        value.type.denotation = "IMAGE"
    proto.doc_string = "Upscales RGB images 2×."
    onnx.helper.set_model_props(
        proto,
        {
            "Image.BitmapPixelFormat": "Rgb8",
            "Image.ColorSpaceGamma": "SRGB",
            "Image.NominalPixelRange": "Normalized_0_1",
        },
    )
    onnx.checker.check_model(proto, full_check=True)
    onnx.save(proto, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        default="anygpu" if anygpu.torch.is_available() else "cpu",
        help="the PyTorch device to train on; by default anygpu, if there is a GPU",
    )
    parser.add_argument("--steps", type=int, default=15_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("upscaler.onnx"))
    arguments = parser.parse_args()

    print(f"Training on {arguments.device}", flush=True)
    model = train(arguments.steps, arguments.seed, arguments.device)
    evaluate(model)
    export(model, arguments.output)
    print(f"Wrote {arguments.output}: {sum(p.numel() for p in model.parameters()):,} weights")


if __name__ == "__main__":
    main()
