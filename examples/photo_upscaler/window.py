"""The window. Only its own thread touches Tk: the others post functions for it to call."""

import queue
import threading
import time
import warnings
from pathlib import Path
from tkinter import filedialog, ttk

import theme
from preview import Preview
from worker import Worker

import anygpu

POLL_MILLISECONDS = 20
MARGIN = 16
WARMING = "Warming up…"
TO_OPEN = [("Photos", ".jpg .jpeg .png .webp .tif .tiff .bmp"), ("All files", "*")]
TO_SAVE = [("PNG", ".png"), ("JPEG", ".jpg"), ("WebP", ".webp")]


class Window:
    def __init__(self, root, model, shaders):
        self.root = root
        self._posted = queue.SimpleQueue()
        self._cancel = threading.Event()
        self._path = self._photo = self._result = None
        self.activity = None  # "reading", "upscaling" or "saving"
        self.is_warm = False
        self._warnings, self._failures = {}, []
        self._lay_out()
        self._begin(None, WARMING)

        # A windowed application has no console for anygpu's warnings to go to.
        warnings.showwarning = self._show_warning
        self._worker = Worker(model, shaders)
        self._when_done(self._worker.warm_up(self._from_thread(self._warming)), self._warmed)
        root.protocol("WM_DELETE_WINDOW", self.close)
        self._poll()

    def _lay_out(self):
        self.root.title("Photo upscaler")
        self.root.minsize(720, 420)
        theme.apply(self.root)
        page = ttk.Frame(self.root, padding=MARGIN)
        page.pack(fill="both", expand=True)
        page.columnconfigure(0, weight=1)
        page.rowconfigure(1, weight=1)

        top, bottom = ttk.Frame(page), ttk.Frame(page)
        self.buttons = {
            "open": ttk.Button(top, text="Open…", command=self._ask_to_open),
            "save": ttk.Button(top, text="Save…", command=self._ask_to_save),
            "upscale": ttk.Button(top, text="Upscale", command=self._upscale),
            "cancel": ttk.Button(bottom, text="Cancel", command=lambda: self._cancel.set()),
        }
        self.buttons["upscale"].configure(style="Accent.TButton")
        for name in ("save", "upscale", "open"):
            self.buttons[name].pack(side="right", padx=(8, 0))
        self.title = ttk.Label(top, text="Photo upscaler", style="Title.TLabel")
        self.title.pack(side="left")

        self.status, self.device = ttk.Label(bottom), ttk.Label(bottom, style="Faint.TLabel")
        self.bar = ttk.Progressbar(bottom)
        bottom.columnconfigure(0, weight=1)
        self.status.grid(row=0, column=0, sticky="w")
        self.device.grid(row=0, column=1, sticky="e")
        self.bar.grid(row=1, column=0, columnspan=2, sticky="ew", pady=(6, 0))
        self.buttons["cancel"].grid(row=0, column=2, rowspan=2, padx=(MARGIN, 0))

        self._preview = Preview(page)
        self.warning = ttk.Label(page, style="Warning.TLabel", width=1)
        self.warning.bind("<Configure>", lambda x: x.widget.configure(wraplength=x.width - 24))
        top.grid(row=0, sticky="ew")
        self._preview.grid(row=1, sticky="nsew", pady=MARGIN)
        bottom.grid(row=3, sticky="ew")

    def _from_thread(self, function):
        """A form of `function` that any thread may call."""
        return lambda *arguments: self._posted.put((function, arguments))

    def _when_done(self, future, function):
        future.add_done_callback(self._from_thread(function))

    def _poll(self):
        self.root.after(POLL_MILLISECONDS, self._poll)
        while not self._posted.empty():
            function, arguments = self._posted.get()
            function(*arguments)

    def _begin(self, activity, status):
        self.activity = activity
        self.status.configure(text=status)
        self._failures = []
        self._show_problems()
        enabled = {
            "open": activity is None,
            "upscale": activity is None and self._photo is not None and self._result is None,
            "save": activity is None and self._result is not None,
            "cancel": activity == "upscaling",
        }
        for name, button in self.buttons.items():
            button.state(["!disabled" if enabled[name] else "disabled"])

    def _show_warning(self, message, *_):
        self._from_thread(self._warn)(str(message))

    def _warn(self, text):
        self._warnings[text[:1].upper() + text[1:]] = None
        self._show_problems()

    def _fail(self, what, error):
        self._begin(None, what)
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        self._failures = [f"{what}: {cause}"]
        self._show_problems()

    def _show_problems(self):
        """Warnings stay, and a failure goes when the next job begins."""
        self.warning.configure(text="\n".join([*self._warnings, *self._failures][-3:]))
        if self._warnings or self._failures:
            self.warning.grid(row=2, sticky="ew", pady=(0, MARGIN))
        else:
            self.warning.grid_remove()

    def _warming(self, done, total):
        self.bar.configure(value=done, maximum=total)

    def _warmed(self, future):
        self.is_warm = True
        self.bar.configure(value=0)
        if error := future.exception():
            self._warn(f"The model cannot run: {error}")
        else:
            self.device.configure(text=f"Runs on {future.result()}")
        if self.status["text"] == WARMING:
            self.status.configure(text="The model cannot run" if error else "Ready")

    def _ask_to_open(self):
        if name := filedialog.askopenfilename(filetypes=TO_OPEN):
            self.open(Path(name))

    def open(self, path):
        def opened(future):
            if error := future.exception():
                return self._fail(f"Cannot open {path.name}", error)
            self._path, self._photo, self._result = path, future.result(), None
            self.title.configure(text=path.name)
            self._preview.show(self._photo)
            self.bar.configure(value=0)
            self._begin(None, "{} × {} pixels".format(*self._photo.size))

        self._begin("reading", f"Opening {path.name}…")
        self._when_done(self._worker.read(path), opened)

    def _upscale(self):
        def advanced(done, total):
            self.bar.configure(value=done, maximum=total)
            self.status.configure(text=f"Upscaling: {done} of {total} tiles")

        def finished(future):
            if error := future.exception():
                self.bar.configure(value=0)
                if isinstance(error, anygpu.CancelledError):
                    return self._begin(None, "Cancelled")
                return self._fail("Cannot upscale", error)
            self._result, device = future.result()
            self.device.configure(text=f"Runs on {device}")
            self._preview.show(self._photo, self._result)
            width, height = self._result.size
            self._begin(None, f"Upscaled to {width} × {height} in {time.monotonic() - start:.1f} s")

        start, self._cancel = time.monotonic(), threading.Event()
        self._begin("upscaling", "Upscaling…")
        future = self._worker.upscale(self._photo, self._from_thread(advanced), self._cancel)
        self._when_done(future, finished)

    def _ask_to_save(self):
        options = {"initialfile": f"{self._path.stem} 2x.png", "defaultextension": ".png"}
        if name := filedialog.asksaveasfilename(filetypes=TO_SAVE, **options):
            self.save(Path(name))

    def save(self, path):
        def saved(future):
            if error := future.exception():
                return self._fail(f"Cannot save {path.name}", error)
            self._begin(None, f"Saved {path.name}")

        self._begin("saving", f"Saving {path.name}…")
        self._when_done(self._worker.write(self._result, path), saved)

    def close(self):
        self._cancel.set()
        self._worker.close()
        self.root.destroy()
