"""Realistic inputs: sentences, photos, printed text and files, prepared as each model expects."""

import io
import json

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SENTENCES = (
    "A cat sleeps on the warm windowsill.",
    "Hello!",
    "The rocket left the pad at dawn, and eight minutes later its crew of four was in orbit.",
    "Graphics processors multiply matrices quickly.",
)
LINES = ("Any GPU", "Total 42.50", "Platform 9", "Fresh coffee", "Open daily")

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def sentences(tokenizer_file, count):
    """Tokenise the first few sentences, padded to the longest."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(SENTENCES[:count])
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def photos(count, height, width):
    from skimage import data

    # These are in scikit-image's wheel; most of its other photos need a download.
    originals = (data.chelsea, data.coffee, data.astronaut, data.rocket)[:count]
    images = [Image.fromarray(load()).resize((width, height)) for load in originals]
    return _batch(images, IMAGENET_MEAN, IMAGENET_DEVIATION)


def page(height, width):
    """One page, with as many lines as fit."""
    image = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(20)
    for top, line in zip(range(6, height - 24, 30), LINES, strict=False):
        draw.text((8, top), line, "black", font)
    return _batch([image])


def lines(count, width):
    """Single lines, cropped as a text detector would leave them."""
    font = ImageFont.load_default(32)
    images = [Image.new("RGB", (width, 48), "white") for _ in range(count)]
    for image, line in zip(images, LINES, strict=False):
        ImageDraw.Draw(image).text((4, 4), line, "black", font)
    return _batch(images)


def lines_either_way_up(count, width):
    batch = lines(count, width)
    batch[1::2] = batch[1::2, :, ::-1, ::-1]
    return batch


def files(count):
    """The first and the last 1,024 bytes of a few files, padded with 256 where they are shorter."""
    picture = io.BytesIO()
    Image.radial_gradient("L").save(picture, "BMP")
    texts = json.dumps({"lines": LINES, "sentences": SENTENCES}), " ".join(SENTENCES)
    rows = np.full((count, 2048), 256, np.int32)
    for row, content in zip(rows, [picture.getvalue(), *map(str.encode, texts)], strict=False):
        length = min(len(content), 1024)
        row[:length], row[-length:] = list(content[:length]), list(content[-length:])
    return rows


def _batch(images, mean=0.5, deviation=0.5):
    pixels = (np.stack(images) / 255 - mean) / deviation
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)
