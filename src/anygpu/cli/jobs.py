"""What `anygpu run` does with one set of files, and with a folder of them."""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from anygpu import Session, files
from anygpu.cli import console, folder, outputs
from anygpu.cli.inputs import Source, read_inputs
from anygpu.cli.labels import top_classes
from anygpu.errors import InputError, OutOfMemoryError, UnsupportedError
from anygpu.images.decoding import Timing
from anygpu.images.picture import Picture, pictures_of

_WARM_RUNS = 20
_WARM_SECONDS = 0.5


def _progress_bar() -> Progress:
    terminal = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=terminal,
        transient=True,
        disable=not terminal.is_interactive,
        # Only to keep results from being drawn across it.
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    )


def _timings(pages: Sequence[dict[str, Any]]) -> list[Timing]:
    """Those of the first input that is an animation, if any is."""
    for name, given in pages[0].items():
        if isinstance(given, Picture) and all(timings := [page[name].timing for page in pages]):
            return timings
    return []


@dataclass(frozen=True)
class Jobs:
    session: Session
    protected: Sequence[Path]  # the files of the model and of the labels
    labels: Sequence[str] | None
    top: int

    def _read(self, sources: Sequence[Source]) -> list[dict[str, Any]]:
        """The inputs for each page. They are decoded here, so that a run's time leaves that out."""
        feeds = read_inputs(sources, self.session.inputs)
        pages = {k: pictures_of(x, True) if isinstance(x, Path) else [x] for k, x in feeds.items()}
        counts = {name: len(each) for name, each in pages.items() if len(each) > 1}
        if len({*counts.values()}) > 1:
            raise InputError(f"the inputs' numbers of pages differ: {counts}")
        return [
            {name: each[number % len(each)] for name, each in pages.items()}
            for number in range(max(counts.values(), default=1))
        ]

    def _paths(self, pages: Sequence[dict[str, Any]], output: Path | None) -> list[Path]:
        if output is None:
            return []
        outputs.check_outputs_fit(self.session.outputs, output)
        return outputs.files_for(output, len(pages), bool(_timings(pages)))

    def _classes(self, pages: Sequence[dict[str, Any]]) -> list[list[str]]:
        if self.labels is None:
            return []
        return [row for results in pages for row in top_classes(results, self.labels, self.top)]

    def one(self, sources: Sequence[Source], output: Path | None, loading: float) -> None:
        pages, wanted = self._read(sources), outputs.destinations(self.session.outputs, output)
        paths, feeds = self._paths(pages, output), pages[0]
        files.check_overwrites(paths, [*self.protected, *(source.path for source in sources)])
        started = time.perf_counter()
        results = [self.session.run(feeds, outputs=wanted)]
        first = time.perf_counter() - started
        results += [self.session.run(page, outputs=wanted) for page in pages[1:]]
        self._note_resizing(feeds)

        classes = self._classes(results)
        if paths:
            names = paths[0] if len(paths) == 1 else f"{paths[0]} to {paths[-1].name}"
            written = outputs.write_outputs(results, paths, _timings(pages))
            console.say(f"Wrote   {names} ({written})")
        for row, lines in enumerate(classes):
            for line in [f"Row {row}", *lines] if len(classes) > 1 else lines:
                console.say(line)

        # A Pillow image is made on the host, and is no part of the model's time.
        wanted = dict.fromkeys(wanted, "pixels")
        times: list[float] = []
        while len(times) < _WARM_RUNS and sum(times) < _WARM_SECONDS:
            started = time.perf_counter()
            self.session.run(feeds, outputs=wanted)
            times.append(time.perf_counter() - started)
        console.say(f"Device  {console.device_of(self.session)}")
        console.say(
            f"Time    {console.duration(statistics.median(times))} a warm run "
            f"(loading {console.duration(loading)}, "
            f"first run with compilation {console.duration(first)})"
        )

    def _note_resizing(self, feeds: dict[str, Any]) -> None:
        for name, given in feeds.items():
            if isinstance(given, Picture):
                placement = self.session.placement(given, name)
                if placement.picture_size != placement.input_size:
                    sizes = (placement.picture_size, placement.input_size)
                    before, after = (f"{width}×{height}" for width, height in sizes)
                    console.note(
                        f"resizing the picture from {before} to {after} for input {name!r}"
                    )

    def each(
        self, sources: Sequence[Source], many: Source, output: Path | None, suffix: str | None
    ) -> bool:
        """Run on each file of the folder `many`. Returns whether all succeeded."""
        paths = folder.inputs_in(many.path)
        targets: Sequence[Path | None] = [None] * len(paths)
        kept = [*self.protected, *paths, *(source.path for source in sources)]
        if output is not None:
            targets = planned = folder.results_for(paths, output, self.session.outputs, suffix)
            outputs.check_outputs_fit(self.session.outputs, planned[0])
            files.check_overwrites(planned, kept)
            kept += planned
            folder.create(output)

        failed, started = 0, time.perf_counter()
        with _progress_bar() as bar:
            for path, target in bar.track(list(zip(paths, targets, strict=True)), description=""):
                given = [replace(x, path=path) if x is many else x for x in sources]
                try:
                    self._file(given, path, target, kept)
                except (InputError, OutOfMemoryError, UnsupportedError, MemoryError) as error:
                    failed += 1
                    console.error(f"{error}" if str(path) in str(error) else f"{path}: {error}")

        done = f"{len(paths) - failed} of {len(paths)} files"
        console.say(f"Done    {done}" + (f", into {output}" if output else ""))
        console.say(f"Device  {console.device_of(self.session)}")
        console.say(f"Time    {console.duration(time.perf_counter() - started)} in all")
        return not failed

    def _file(
        self, sources: Sequence[Source], path: Path, target: Path | None, kept: Sequence[Path]
    ) -> None:
        pages, wanted = self._read(sources), outputs.destinations(self.session.outputs, target)
        if len(paths := self._paths(pages, target)) > 1:  # names that nothing has checked yet
            files.check_overwrites(paths, kept)
        results = [self.session.run(page, outputs=wanted) for page in pages]
        if paths:
            outputs.write_outputs(results, paths, _timings(pages))
        for lines in self._classes(results):
            console.say(path.name)
            for line in lines:
                console.say(line)
