"""What has been released keeps working. public_surface.txt lists it, and may only grow."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer

from anygpu.cli import app

LINES = Path(__file__).with_name("public_surface.txt").read_text(encoding="utf-8").splitlines()
COMMANDS = [line.split()[1:] for line in LINES if line.startswith("anygpu ")]
NAMES = [line for line in LINES if line.startswith("anygpu.")]


def parameters_of(function):
    """Those that may be positional, and those that need their names, as the list spells them."""
    positional, named = [], []
    for x in inspect.signature(function).parameters.values():
        plain = str(x.replace(annotation=x.empty)).replace(" ", "")
        if x.name != "self":
            (named if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD) else positional).append(plain)
    return positional, named


def fault_in(line):
    name, is_called, parameters = line.removesuffix(")").partition("(")
    owner, _, member = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    if dataclasses.is_dataclass(owner) and member in owner.__dataclass_fields__:
        return None
    if not hasattr(owner, member):
        return "it is gone"
    if not is_called:
        return None

    positional, named = parameters_of(getattr(owner, member))
    before, after = [*re.split(r"(?:^|, )\*, ", parameters), ""][:2]
    before, after = before.split(", ") if before else [], after.split(", ") if after else []
    others = {*positional[len(before) :], *named}
    is_kept = positional[: len(before)] == before and others >= set(after)
    if is_kept and all("=" in x or "*" in x for x in others - set(after)):
        return None
    return f"it now takes {positional} and {named}"


def test_names_and_signatures():
    assert not {line: fault for line in NAMES if (fault := fault_in(line))}


@pytest.mark.parametrize(
    "line",
    [
        "anygpu.Session.walk(inputs)",
        "anygpu.Session.run(state=None, inputs)",
        "anygpu.Session.run(inputs, state=0)",
        "anygpu.Session.run(inputs, state=None, *, lost=None)",
        "anygpu.Session.run()",
    ],
)
def test_a_break_is_noticed(line):
    assert fault_in(line)


@pytest.mark.parametrize("package", ["", ".graphics", ".ops", ".ort", ".torch"])
def test_nothing_is_exported_by_accident(package):
    module = importlib.import_module(f"anygpu{package}")
    listed = {"anygpu.ops", *(line.partition("(")[0] for line in NAMES)}
    unlisted = {f"{module.__name__}.{name}" for name in module.__all__} - listed
    assert not unlisted, "list what is meant to be public in public_surface.txt"


def test_commands_and_their_options():
    commands = typer.main.get_command(app).commands
    for name, *options in COMMANDS:
        known = {flag for x in commands[name].params for flag in (*x.opts, *x.secondary_opts)}
        assert known >= set(options), name
