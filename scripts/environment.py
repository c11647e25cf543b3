"""Make the checkout's virtual environment: `python scripts/environment.py [EXTRA...]`."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
CACHE = (ROOT / ".cache").resolve()  # checkouts can share one through a link
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 11)

# On Windows, a file or a pipe gets a code page that may lack the letters of a path.
sys.stdout.reconfigure(errors="backslashreplace")


def prepare(*extras: str) -> Path:
    """Install the project and these extras in .venv, unless they are there. Return its Python."""
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"anygpu needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if not succeeds(PYTHON, "-c", "import pip"):
        print(f"Creating {VENV}", flush=True)
        advice = "On Debian and Ubuntu, Python needs the python3-venv package for this."
        require(sys.executable, "-m", "venv", VENV, advice=advice)
        for stale in VENV.glob("installed-*"):
            stale.unlink()

    # An editable install records the checkout's path, so moving it also calls for a new one.
    state = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamps = [VENV / f"installed-{name}" for name in ("anygpu", *extras)]
    if not all(stamp.exists() and stamp.read_text() == state for stamp in stamps):
        wanted = f"[{','.join(extras)}]" if extras else ""
        print(f"Installing anygpu{wanted}, which can take a few minutes", flush=True)
        options = "--quiet", "--no-compile"  # most of the packages' modules are never imported
        require(PYTHON, "-m", "pip", "install", *options, "--editable", f".{wanted}")
        for stamp in stamps:
            stamp.write_text(state)
    return PYTHON


def build_once(folder: Path, recipe: object, build: Callable[[], None]) -> None:
    """Have `build` make the folder afresh, unless it was completed here from the same recipe."""
    stamp, state = folder / "installed", ascii((recipe, folder))
    if not (stamp.exists() and stamp.read_text() == state):
        shutil.rmtree(folder, ignore_errors=True)
        build()
        stamp.write_text(state)


def project() -> dict:
    """The table `project` of pyproject.toml."""
    import tomllib  # not at the top, where too old a Python would fail before `prepare` says why

    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def succeeds(*command: str | Path) -> bool:
    """Say whether a command exists and passes, hiding what it prints."""
    try:
        return subprocess.run(command, capture_output=True, cwd=ROOT).returncode == 0
    except OSError:
        return False


def require(*command: str | Path, advice: str = "", cwd: str | Path = ROOT) -> None:
    """Run a command, and end the script with a message if it fails."""
    if subprocess.run(command, cwd=cwd).returncode != 0:
        sys.exit(f"This command failed: {shlex.join(map(str, command))}\n{advice}".strip())


if __name__ == "__main__":
    prepare(*sys.argv[1:])
