"""All that takes time, in the background. Nothing here knows of the window."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageOps

import anygpu

PRECISION = "fp16"
# Small tiles keep the bar moving, and leave the GPU to other programs in between.
TILE = 256
OUTPUTS = {"upscaled": "image"}


class Worker:
    """Each method returns a future at once. Jobs run in the order of the calls."""

    def __init__(self, model, shaders):
        self._thread = ThreadPoolExecutor(1, "upscaler")
        self._closing = threading.Event()
        # Importing anygpu's layers and opening a device take a second or two.
        self._session = self._thread.submit(self._load, model, shaders)

    def _load(self, model, shaders):
        tiles = anygpu.ImageFormat(fit="tile", size=(TILE, TILE), overlap=8)
        return anygpu.Session(model, precision=PRECISION, images=tiles, shaders=shaders)

    def warm_up(self, progress):
        """Gives the name of the device."""

        def job():
            session, sizes = self._session.result(), {"image": (TILE, TILE)}
            pending = session.prepare_async(
                sizes, outputs=OUTPUTS, progress=progress, cancel=self._closing
            )
            pending.result()
            return _where(session, session.device.info.id)

        return self._thread.submit(job)

    def read(self, path):
        """In a thread of its own, so that a photo shows while the model still warms up."""
        reader = ThreadPoolExecutor(1, "reader")
        future = reader.submit(_read, path)
        reader.shutdown(wait=False)
        return future

    def upscale(self, photo, progress, cancel):
        """Gives the result, and the name of the device that made it."""

        def job():
            session = self._session.result()
            results = session.run(
                {"image": photo}, outputs=OUTPUTS, progress=progress, cancel=cancel
            )
            return results["upscaled"], _where(session, session.report().device)

        return self._thread.submit(job)

    def write(self, picture, path):
        return self._thread.submit(_write, picture, path)

    def close(self):
        """A file that is being saved is still completed before the process ends."""
        self._closing.set()
        self._thread.shutdown(wait=False)


def _where(session, device):
    return "the CPU" if device == "cpu" else f"{session.device.info.name} · {device}"


def _read(path):
    with Image.open(path) as file:
        return ImageOps.exif_transpose(file)


def _write(picture, path):
    """A failure leaves any older file as it was."""
    if path.suffix.lower() in (".jpg", ".jpeg"):
        picture = picture.convert("RGB")
    partial = path.with_name(f".{os.getpid()}-{path.name}")
    try:
        picture.save(partial, quality=95, icc_profile=picture.info.get("icc_profile"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
