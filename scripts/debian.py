"""Unpack the packages of any Debian suite into a folder, without installing them on the system."""

import getpass
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from environment import require

LIBRARIES = Path("usr/lib/x86_64-linux-gnu")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _mirror() -> str:
    """The one that this system's apt uses."""
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    found = shutil.which("apt-get") and subprocess.check_output(listing, text=True).split()
    for address in found or ():
        if address.endswith("/debian/"):
            return address
    sys.exit("These tests take packages from Debian's archive, so they need a Debian system.")


@contextmanager
def _apt(kind: str, suite: str) -> Iterator[tuple[list[str], Path]]:
    """The command of an apt that knows only `suite` and has nothing installed, and its folder."""
    suites = dict.fromkeys([suite.removesuffix("-backports"), suite])
    sources = "".join(f"{kind} [signed-by={_KEYRING}] {_mirror()} {x} main\n" for x in suites)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for folder in ("lists/partial", "archives/partial", "none"):
            (home / folder).mkdir(parents=True)
        (home / "sources.list").write_text(sources)
        (home / "status").touch()
        settings = {
            "Dir::Etc::sourcelist": home / "sources.list",
            "Dir::Etc::sourceparts": home / "none",
            "Dir::State::lists": home / "lists",
            "Dir::State::status": home / "status",
            "Dir::Cache": home,
            "Debug::NoLocking": "true",
            "APT::Sandbox::User": getpass.getuser(),
        }
        command = ["apt-get", "-qq", *(f"-o{key}={x}" for key, x in settings.items())]
        require(*command, "update")
        yield command, home


def unpack(folder: Path, suite: str, packages: Iterable[str]) -> None:
    """The packages and all that they depend on. Their scripts are not run."""
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Unpacking {', '.join(packages)} of Debian's {suite} in {folder}", flush=True)
    with _apt("deb", suite) as (apt, home):
        options = ["--yes", "--download-only", "--no-install-recommends", "--target-release", suite]
        require(*apt, "install", *options, *packages)
        for package in (home / "archives").glob("*.deb"):
            require("dpkg-deb", "--extract", package, folder)


def unpack_source(folder: Path, suite: str, package: str) -> None:
    """`folder` must not exist. Needs dpkg-dev."""
    with _apt("deb-src", suite) as (apt, home):
        download = [*apt, "source", "--download-only", "--target-release", suite, package]
        subprocess.run(download, cwd=home, check=True)
        (description,) = home.glob("*.dsc")
        require("dpkg-source", "-q", "--no-copy", "--extract", description, folder)
