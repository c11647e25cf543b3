"""Reports as JSON: writing the current version, and checking and reading every version."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any

from anygpu.errors import InputError
from anygpu.qualify.report import Report
from anygpu.qualify.summary import SHARE_SLACK, summarise

FORMAT = "anygpu-qualify"
VERSION = 1

_KINDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_LARGEST = 2**63


class _Damage(Exception):
    def __init__(self, place: str, expected: str, found: object) -> None:
        super().__init__(f"{place} must be {expected}, but is {json.dumps(found)[:40]}")


def to_json(report: Report) -> str:
    stored = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(report)}
    stored["summary"] = dataclasses.asdict(summarise(report))
    return json.dumps(stored, indent=1, allow_nan=False) + "\n"


def _record(kind: Any, stored: Any, place: str) -> Any:
    if not isinstance(stored, dict):
        raise _Damage(place, "an object", stored)
    values = {}
    for field in dataclasses.fields(kind):
        inner = f"{place}.{field.name}".lstrip(".")
        if field.name in stored:
            values[field.name] = _parse(field.type, stored[field.name], inner)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{inner} is missing")
    return kind(**values)


def _parse(kind: Any, stored: Any, place: str) -> Any:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record(kind, stored, place)
    if origin is types.UnionType:
        return None if stored is None else _parse(options[0], stored, place)
    if origin is list:
        if not isinstance(stored, list):
            raise _Damage(place, "a list", stored)
        return [_parse(options[0], x, f"{place}[{i}]") for i, x in enumerate(stored)]
    if origin is typing.Literal:
        if stored not in options:
            raise _Damage(place, f"one of {', '.join(options)}", stored)
    elif type(stored) not in ((int, float) if kind is float else (kind,)):
        raise _Damage(place, _KINDS[kind], stored)
    elif kind in (int, float) and not 0 <= stored < (_LARGEST if type(stored) is int else math.inf):
        raise _Damage(place, "finite and not negative", stored)
    return stored


def _check(report: Report) -> None:
    shares = [machine.share for machine in report.machines]
    if not shares:
        raise ValueError("it has no machines")
    if min(shares) <= 0 or sum(shares) > 1 + SHARE_SLACK:
        raise _Damage("the machines' shares", "above 0 and add up to at most 1", shares)
    for machine in report.machines:
        for result in machine.results:
            if result.status == "ran" and None in (result.timing, result.check, result.fallbacks):
                raise ValueError(f"{result.contender.id} ran, but lacks timing, check or fallbacks")


def read(path: Path) -> Report:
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
            raise _Damage("version", "a whole number from 1", version)
        report: Report = _record(Report, stored, "")
        _check(report)
    except (_Damage, ValueError) as damage:
        raise InputError(f"the report {path} is damaged: {damage}") from None
    return report
