"""Regenerate the tables in docs/reference: `python -m scripts.reference_pages`."""

import enum
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from anygpu import ops
from anygpu.cli import app
from scripts import directml

DOCS = Path(__file__).parents[1] / "docs/reference"
MARK = "<!-- `python -m scripts.reference_pages` generates all that follows. -->\n"

# The modules of `ops` in each family.
FAMILIES = {
    "Element-wise": "elementwise arithmetic trigonometry",
    "Activations": "activations",
    "Reductions and sorting": "reductions scans sorting selection",
    "Products and transforms": "matrix contraction convolution fourier",
    "Softmax and norms": "norms",
    "Attention and recurrence": "attend heads recurrent_layers",
    "Pooling and resampling": "pooling patches resize sampling regions",
    "Shapes": "views rearrangement",
    "Indexing": "indexing scattering",
    "Creation": "creation patterns random",
    "Quantisation": "quantization quantized",
    "Gradients and Adam": "gradients",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def call(function: Callable[..., object]) -> str:
    """Its signature, without types."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        default = float(f"{default:.4g}") if isinstance(default, float) else default
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{function.__name__}{inspect.Signature(parameters)}".replace(", /", "")


def family_of(function: Callable[..., object]) -> str:
    module = "gradients" if function.__name__.endswith("_grad") else function.__module__
    (family,) = (name for name, each in FAMILIES.items() if module.split(".")[-1] in each.split())
    return family


def reference() -> Iterator[str]:
    everything = [getattr(ops, name) for name in ops.__all__]
    for family in FAMILIES:
        functions = [each for each in everything if family_of(each) == family]
        yield f"### {family}\n"
        if plain := [call(each) for each in functions if not each.__doc__]:
            yield f"{code(plain)}\n"
        rows = [[code([call(f)]), " ".join(f.__doc__.split())] for f in functions if f.__doc__]
        yield table(["Function", "Notes"], rows)


def translation() -> Iterator[str]:
    for title, entries in directml.TABLES.items():
        rows = [
            [code(names), code(function.__name__ for function in functions), note]
            for names, functions, note in entries
        ]
        yield f"### {title}\n"
        yield table(["`DML_OPERATOR_`", "`anygpu.ops`", "Notes"], rows)


def default_of(option: Any) -> str:
    default = option.default.value if isinstance(option.default, enum.Enum) else option.default
    return "" if default is None or isinstance(default, bool) else f"`{default}`"


def spelling_of(option: Any) -> str:
    if option.param_type_name == "argument":
        return code([option.metavar])
    *others, last = *option.opts, *option.secondary_opts
    return code([*others, f"{last} {option.metavar or ''}".strip()])


def commands() -> Iterator[str]:
    everything: Any = typer.main.get_command(app)
    for name, command in everything.commands.items():
        yield f"## `anygpu {name}`\n\n{command.help}\n"
        if rows := [[spelling_of(x), default_of(x), x.help] for x in command.params]:
            yield table(["Argument", "Default", "Meaning"], rows)


def pages() -> dict[Path, str]:
    """What each page should hold: its own introduction, and fresh tables."""
    texts = {}
    for name, parts in {"ops": reference(), "directml": translation(), "cli": commands()}.items():
        path = DOCS / f"{name}.md"
        introduction = path.read_text(encoding="utf-8").partition(MARK)[0]
        texts[path] = "\n".join([introduction + MARK, *parts])
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
