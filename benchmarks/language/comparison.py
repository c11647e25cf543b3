"""Times `LanguageModel` beside llama.cpp's `llama-bench`. Exits with 1 if a result is wrong."""

import argparse
import functools
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import anygpu
from benchmarks import hardware
from benchmarks.cliffs.workers import measured
from benchmarks.language import ours
from benchmarks.language.shapes import SHAPES, write
from benchmarks.models import TOLERANCE

_PEER = "llama-bench"
_PEERS_MASK = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
_MASKED = " without matrix units"
_START = "Start to the second token, s"
_NUCLEUS = {"temperature": 1.0, "top_p": 0.9, "seed": 0}

Figures = dict[str, float]


class Lengths(NamedTuple):
    short: int
    long: int
    generated: int

    def names(self) -> list[str]:
        prompts = [f"Prompt of {x:,}, tokens/s" for x in self[:2]]
        return [*prompts, *(f"Generating after {x:,}, tokens/s" for x in (0, self.long))]


def _made(name: str, folder: Path) -> None:
    if not (folder / name / "genai_config.json").exists():
        write(SHAPES[name], folder / name)
    if not (folder / name / "logits.npy").exists():
        ours.write_reference(SHAPES[name], folder / name)


def _load(options: argparse.Namespace, case: str) -> Callable[[], Figures]:
    name, is_masked, lengths = case.removesuffix(_MASKED), case.endswith(_MASKED), options.lengths
    device = anygpu.Device(options.device, without=["cooperative-matrix"] * is_masked)
    timed = ours.Timed(SHAPES[name], options.keep / name, device)
    error = timed.error()
    for prompt in (1, lengths.short, lengths.long):
        timed.compile(prompt, lengths.generated + 1)
    if not is_masked:
        timed.compile(1, lengths.long)
        timed.compile(1, 2, **_NUCLEUS)

    @functools.cache
    def finish() -> Figures:
        speeds = [*map(timed.reading, lengths[:2])]
        speeds += [timed.generating(x, lengths.generated) for x in (0, lengths.long)]
        figures = dict(zip(lengths.names(), speeds, strict=True)) | {"Error": error}
        if not is_masked:
            memory = timed.memory(lengths.long + lengths.generated)
            greedy, sampled = (timed.generating(0, lengths.generated, **x) for x in ({}, _NUCLEUS))
            figures["Memory over weights and cache"] = memory
            figures["Time with top_p over greedy"] = greedy / sampled
        return figures

    return finish


def _peer(case: str, folder: Path, *options: object) -> list[float]:
    """Its best repeats, since the first ones compile, and wait for the clock to rise."""
    command = [_PEER, "-m", folder / case.removesuffix(_MASKED) / "model.gguf", "-fa", 1, *options]
    variables = os.environ | (_PEERS_MASK if case.endswith(_MASKED) else {})
    words = [*map(str, command), "-o", "json"]
    printed = subprocess.check_output(words, env=variables, stderr=subprocess.DEVNULL)
    return [max(result["samples_ts"]) for result in json.loads(printed)]


def _peers_figures(case: str, folder: Path, lengths: Lengths) -> Figures:
    """It reads a long prompt faster in pieces of 2,048 than in its usual ones of 512."""
    short, long, generated = lengths
    speeds = _peer(case, folder, "-r", 5, "-ub", 2048, "-p", f"{long},{short}", "-n", 0)[::-1]
    speeds += _peer(case, folder, "-r", 3, "-p", 0, "-n", generated, "-d", f"0,{long}")
    return dict(zip(lengths.names(), speeds, strict=True))


def _starts(case: str, options: argparse.Namespace) -> Figures:
    """With the caches that loading has filled."""
    short, long, _ = options.lengths
    run = functools.partial(ours.in_a_new_process, options.keep / case, options.device)
    slowest = max(b - a for a, b in itertools.pairwise(run(1, long))) * 1e3
    return {_START: min(run(short, 2)[1] for _ in range(2)), f"Slowest of {long:,}, ms": slowest}


def _peers_start(case: str, folder: Path, prompt: int) -> Figures:
    """To its exit after one prompt."""
    options = "-r", 1, "--no-warmup", "-p", prompt, "-n", 0
    return {_START: min(timeit.repeat(lambda: _peer(case, folder, *options), number=1, repeat=2))}


def _rows(case: str, own: Figures, peer: Figures) -> Iterator[str]:
    def shown(figure: float) -> str:
        return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"

    for name, figure in own.items():
        beside = f"{shown(peer[name])} | {figure / peer[name]:.2f}" if name in peer else " | "
        yield f"| {case} | {name} | {shown(figure)} | {beside} |"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b", "3b-experts"])
    add("--lengths", type=int, nargs=3, default=[512, 4096, 128], help="of two prompts and a reply")
    add("--masked", action=argparse.BooleanOptionalAction, default=True, help="also" + _MASKED)
    add("--peer", action=argparse.BooleanOptionalAction, default=bool(shutil.which(_PEER)))
    add("--device", default="vulkan")
    add("--keep", type=Path, metavar="FOLDER", help="keep and reuse the models here")
    return parser


def _run(options: argparse.Namespace) -> bool:
    folder, lengths, is_right = options.keep, options.lengths, True
    with ProcessPoolExecutor() as pool:
        list(pool.map(functools.partial(_made, folder=folder), options.shapes))
    print(f"{anygpu.Device(options.device).info.name}\n")  # calibrated while nothing else runs
    dense = [name for name in options.shapes if not SHAPES[name].experts]
    cases = [*options.shapes, *(name + _MASKED for name in dense if options.masked)]
    processes = min(len(cases), hardware.cores())
    results = list(measured(functools.partial(_load, options), cases, processes))

    print("| Model | Measure | anygpu | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
    for case, own in zip(cases, results, strict=True):
        peer = _peers_figures(case, folder, lengths) if options.peer else {}
        if case in options.shapes:
            own |= _starts(case, options)
            peer |= _peers_start(case, folder, lengths.short) if options.peer else {}
        print(*_rows(case, own, peer), sep="\n", flush=True)
        is_right &= own["Error"] <= TOLERANCE
    return is_right


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        options.keep, options.lengths = options.keep or Path(temporary), Lengths(*options.lengths)
        return int(not _run(options))
