"""The same part of a photo and of its upscaled form, side by side, pixel for pixel."""

import tkinter as tk

import theme
from PIL import Image

SCALE = 2
GAP = 12


class Preview(tk.Canvas):
    """It draws only what is in view, so a photo of any size costs the same. Dragging pans."""

    def __init__(self, parent):
        super().__init__(parent, width=900, height=440, bg=theme.WINDOW, highlightthickness=0)
        self._photo = self._result = None
        self._centre = self._grip = (0, 0)
        self._shown = []  # Tk does not hold on to its images
        self.bind("<Configure>", lambda _: self._draw())
        self.bind("<ButtonPress-1>", self._grab)
        self.bind("<B1-Motion>", self._drag)

    def show(self, photo, result=None):
        if photo is not self._photo:
            self._centre = photo.width / 2, photo.height / 2
        self._photo, self._result = photo, result
        self.configure(cursor="fleur")
        self._draw()

    def _grab(self, event):
        self._grip = event.x, event.y

    def _drag(self, event):
        (x, y), (grip_x, grip_y) = self._centre, self._grip
        self._centre = x - (event.x - grip_x) / SCALE, y - (event.y - grip_y) / SCALE
        self._grab(event)
        self._draw()

    def _view(self, pane):
        """The box of the photo that fills a pane. The centre is kept away from the edges."""
        starts, ends = [], []
        for centre, side, room in zip(self._centre, self._photo.size, pane, strict=True):
            length = max(1, min(side, room // SCALE))
            starts.append(round(min(max(centre - length / 2, 0), side - length)))
            ends.append(starts[-1] + length)
        self._centre = tuple((start + end) / 2 for start, end in zip(starts, ends, strict=True))
        return (*starts, *ends)

    def _draw(self):
        self.delete("all")
        self._shown.clear()
        width, height = self.winfo_width(), self.winfo_height()
        if self._photo is None:
            self._pane(0, (width, height), None, "Open a photo to double its width and height")
            return
        pane = (width - GAP) // 2, height
        box = self._view(pane)
        before = _as_rgba(self._photo.crop(box))
        before = before.resize([SCALE * x for x in before.size], Image.Resampling.BICUBIC)
        after = self._result and _as_rgba(self._result.crop([SCALE * x for x in box]))
        self._pane(0, pane, before, "Bicubic")
        self._pane(width - pane[0], pane, after, "Upscaled" if after else "Not upscaled yet")

    def _pane(self, left, size, picture, caption):
        width, height = size
        middle = left + width // 2, height // 2
        self.create_rectangle(left, 0, left + width, height, fill=theme.PANE, width=0)
        if picture is None:
            self.create_text(middle, text=caption, fill=theme.FAINT, font=theme.BODY)
            return
        flat = Image.alpha_composite(Image.new("RGBA", picture.size, theme.PANE), picture)
        ppm = b"P6 %d %d 255 " % flat.size + flat.convert("RGB").tobytes()
        self._shown.append(tk.PhotoImage(master=self, data=ppm, format="ppm"))
        self.create_image(middle, image=self._shown[-1])
        label = self.create_text(
            left + 20, 16, text=caption, anchor="nw", fill=theme.TEXT, font=theme.BODY
        )
        x0, y0, x1, y1 = self.bbox(label)
        self.create_rectangle(x0 - 8, y0 - 4, x1 + 8, y1 + 4, fill=theme.WINDOW, width=0)
        self.tag_raise(label)


def _as_rgba(picture):
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits, and not scale them
        picture = picture.convert("I").point(lambda level: level / 257)
    return picture.convert("RGBA")
