"""Reports as files: writing the current version safely, and checking and reading every version."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from anygpu.errors import InputError
from anygpu.files import replacing, resolved
from anygpu.qualify.report.schema import QualifyReport
from anygpu.qualify.report.summary import SHARE_SLACK, summarise

FORMAT = "anygpu-qualify"
VERSION = 1


def to_json(report: QualifyReport) -> str:
    stored = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(report)}
    stored["summary"] = dataclasses.asdict(summarise(report))
    return json.dumps(stored, indent=1, allow_nan=False) + "\n"


def _check(report: QualifyReport) -> None:
    shares = [machine.share for machine in report.machines]
    if not shares:
        raise ValueError("it has no machines")
    if min(shares) <= 0 or sum(shares) > 1 + SHARE_SLACK:
        raise ValueError("the machines' shares must be above 0, and add up to at most 1")
    for machine in report.machines:
        for result in machine.results:
            if result.status == "ran" and None in (result.timing, result.check, result.fallbacks):
                raise ValueError(f"{result.contender.id} ran, but lacks timing, check or fallbacks")


def read(path: Path) -> QualifyReport:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the report {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the report {path} is damaged, or is not JSON: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"{path} is not a report of `anygpu qualify`")
    version = stored.get("version")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"the report {path} has format version {version}, and this anygpu reads up to "
            f"{VERSION}: upgrade anygpu"
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError("its version must be a whole number from 1")
        report = msgspec.convert(stored, QualifyReport)
        _check(report)
    except (msgspec.ValidationError, ValueError) as damage:
        raise InputError(f"the report {path} is damaged: {damage}") from None
    return report


def _same(a: Path, b: Path) -> bool:
    if os.path.exists(a) and os.path.exists(b):
        return a.samefile(b)
    return resolved(a) == resolved(b)


def check_destinations(destinations: Sequence[Path], sources: Sequence[Path]) -> None:
    """Refuse a path before any time is spent."""
    for number, path in enumerate(destinations):
        folder = resolved(path).parent
        if any(_same(path, other) for other in destinations[:number]):
            raise InputError(f"--json and --html both name {path}")
        if source := next((x for x in sources if _same(path, x)), None):
            raise InputError(f"writing {path} would overwrite {source}, which this command reads")
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"cannot write {path}: it is a folder or a device")
        if not os.path.isdir(folder):
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if not all(os.access(x, os.W_OK) for x in (folder, path) if os.path.exists(x)):
            raise InputError(f"cannot write {path}: permission denied")


def write(path: Path, text: str) -> None:
    """The file is complete before it takes the path's place."""
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
