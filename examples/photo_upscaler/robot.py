"""Drives the window without a person, by pressing its buttons and answering its dialogs."""

import argparse
import itertools
import json
import time
import traceback
from tkinter import filedialog

from PIL import ImageGrab

STEPS = ("open=FILE", "upscale", "cancel", "save=FILE", "wait", "tile", "screenshot=FILE")
HELP = (
    f"take these steps and end: {', '.join(STEPS)}. "
    "`wait` lasts until nothing is left to do, and `tile` until a tile is done"
)
POLL_MILLISECONDS = 10


def step(text):
    name, _, file = text.partition("=")
    if (f"{name}=FILE" if file else name) not in STEPS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(STEPS)}")
    return name, file


class Robot:
    def __init__(self, window, log):
        self._window, self._log, self._records = window, log, []

    def run(self, steps):
        """Returns the process's status."""
        root = self._window.root
        root.report_callback_exception = self._fail
        root.after_idle(self._advance, self._script(steps))
        root.mainloop()
        if self._log:
            self._log.write_text(json.dumps(self._records, indent=1))
        return int(any("error" in record for record in self._records))

    def _fail(self, *error):
        traceback.print_exception(*error)
        self._records.append({"error": "".join(traceback.format_exception(*error))})
        self._window.close()

    def _advance(self, script):
        if next(script, False):
            self._window.root.after(POLL_MILLISECONDS, self._advance, script)
        else:
            self._window.close()

    def _script(self, steps):
        """It yields to let the window run."""
        for name, file in steps:
            times = [time.monotonic()]
            for _ in self._take(name, file):
                yield True
                times.append(time.monotonic())
            pause = max(b - a for a, b in itertools.pairwise(times))
            timing = {"seconds": times[-1] - times[0], "longest_pause": pause}
            self._records.append({"step": name, **self._seen(), **timing})

    def _take(self, name, file):
        window = self._window
        if name in window.buttons:
            if window.buttons[name].instate(["disabled"]):
                raise RuntimeError(f"the button {name!r} is disabled: {self._seen()}")
            filedialog.askopenfilename = filedialog.asksaveasfilename = lambda **_: file
            window.buttons[name].invoke()
        yield
        while name == "wait" and (window.activity or not window.is_warm):
            yield
        while name == "tile" and window.activity and not self._has_tile():
            yield
        if name == "screenshot":
            root = window.root
            root.update()
            x, y = root.winfo_rootx(), root.winfo_rooty()
            ImageGrab.grab((x, y, x + root.winfo_width(), y + root.winfo_height())).save(file)

    def _has_tile(self):
        return self._window.is_warm and self._window.bar["value"] > 0

    def _seen(self):
        window = self._window
        texts = {name: getattr(window, name)["text"] for name in ("status", "device", "warning")}
        enabled = [name for name, x in window.buttons.items() if x.instate(["!disabled"])]
        return {**texts, "bar": [window.bar["value"], window.bar["maximum"]], "enabled": enabled}
