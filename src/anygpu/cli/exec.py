"""`anygpu exec`: run an unmodified program, with its use of DirectML served by us."""

import dataclasses
import os
import shutil
import sys
import sysconfig
import tempfile
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from anygpu.cli import console, launch, torch_tally
from anygpu.cli.options import PrecisionName
from anygpu.errors import UnsupportedError

if TYPE_CHECKING:
    from anygpu.ort.tally import Tally

# Our options end at the program's name.
PARSING = {"allow_interspersed_args": False}


def execute(
    program: Annotated[
        str,
        typer.Argument(
            metavar="SCRIPT", help="A Python file, folder or zip, or a command on PATH."
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="Passed on as they are.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also take CPU and CUDA sessions, and PyTorch's CUDA.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="auto, an API (vulkan), or one that 'anygpu devices' lists.")
    ] = None,
    precision: Annotated[
        PrecisionName | None, typer.Option(help="The models' own, or float16 where that is safe.")
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="At the end, say what ran on the GPU.")
    ] = False,
) -> None:
    """Run a Python program, with anygpu in place of DirectML, or with --all of CUDA too."""
    from anygpu.ort.interception import InterceptSettings
    from anygpu.ort.tally import total
    from anygpu.startup.sitecustomize import CUDA_VARIABLE, TORCH_VARIABLE

    if getattr(sys, "frozen", False):
        raise UnsupportedError("exec needs a Python interpreter, and this is a frozen application")
    if device is not None:
        _check_device(device)
    command = [sys.executable, "-m", program] if module else _command_for(program)
    command += arguments or []
    defaults = {"device": device, "precision": precision.value if precision else None}
    settings = InterceptSettings(everything, {name: x for name, x in defaults.items() if x})
    environment = os.environ | {TORCH_VARIABLE: "1"} | ({CUDA_VARIABLE: "1"} if everything else {})
    if not report:
        launch.become(command, environment | settings.variables())

    with tempfile.TemporaryDirectory(prefix="anygpu-", ignore_cleanup_errors=True) as folder:
        settings = dataclasses.replace(settings, tallies=folder)
        status = launch.supervise(command, environment | settings.variables())
        tally, torch_use = total(folder), torch_tally.total(folder)
    if tally.sessions or tally.declined or not torch_use.devices:
        _report(tally, everything)
    if torch_use.devices:
        _report_torch(torch_use)
    launch.end_with(status)


def _check_device(name: str) -> None:
    """Now, since a program may take a session's failure in its stride and use the CPU."""
    from anygpu.runtime.device import choice

    with suppress(choice.NoGpu):  # the provider warns of that
        choice.choose(name)


def _command_for(program: str) -> list[str]:
    """What Python can run goes to Python, which also reports a program that is nowhere."""
    if not any(map(os.path.isfile, (program, os.path.join(program, "__main__.py")))):
        # Our own environment may not have been activated.
        found = shutil.which(program) or shutil.which(program, path=sysconfig.get_path("scripts"))
        if found:
            return [found]
    elif _is_not_python(program):
        return [os.path.abspath(program)]
    return [sys.executable, "--", program]


def _is_not_python(path: str) -> bool:
    """Whether it is a binary or a shell's script, as many programs' launchers are."""
    if sys.platform == "win32":
        return path.lower().endswith((".exe", ".bat", ".cmd"))
    if path.endswith(".py") or os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):
        return False
    with open(path, "rb") as file:
        start = file.readline(256)
    return start.startswith(b"\x7fELF") or (start.startswith(b"#!") and b"python" not in start)


def _report(tally: "Tally", everything: bool) -> None:
    if tally.sessions:
        console.note(
            f"anygpu ran {_count(tally.sessions, 'session')} on {', '.join(sorted(tally.devices))}"
            f": {_count(tally.nodes, 'node')}, {_count(tally.runs, 'run')}, "
            f"{_count(tally.dispatches, 'dispatch', 'es')}"
        )
    else:
        hint = "" if everything or tally.nodes else "; --all also takes those for the CPU or CUDA"
        console.note(f"anygpu ran no session{hint}")
    if tally.declined:
        operators = ", ".join(f"{name} ({count})" for name, count in tally.declined.most_common())
        console.note(f"left to ONNX Runtime: {operators}")


def _report_torch(use: torch_tally.Use) -> None:
    console.note(
        f"anygpu ran PyTorch on {', '.join(sorted(use.devices))}: "
        f"{_count(use.fallbacks.total(), 'fallback')} to the CPU"
    )
    if use.fallbacks:
        operators = ", ".join(f"{name} ({count})" for name, count in use.fallbacks.most_common())
        console.note(f"left to PyTorch's CPU kernels: {operators}")


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"
