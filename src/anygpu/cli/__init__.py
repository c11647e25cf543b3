"""The `anygpu` command."""

import sys
from typing import Annotated

import typer

from anygpu.cli import (
    bench,
    chat,
    console,
    devices,
    exec,
    export,
    library,
    precompile,
    profile,
    qualify,
    run,
    tune,
)
from anygpu.errors import Error
from anygpu.version import __version__

app = typer.Typer(
    help="Machine learning on whatever GPU you have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long options short, and give flags a type
)
app.command()(devices.devices)
app.command()(run.run)
app.command()(chat.chat)
app.command("exec", context_settings=exec.PARSING)(exec.execute)
app.command()(library.library)
app.command()(bench.bench)
app.command()(profile.profile)
app.command()(tune.tune)
app.command()(precompile.precompile)
app.command()(export.export)
app.command()(qualify.qualify)
app.command()(qualify.merge)


def _say_version(wanted: bool) -> None:
    if wanted:
        console.say(f"anygpu {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line, turning every expected failure into one message."""
    if getattr(sys, "frozen", False):  # `qualify` starts its workers from this same executable
        import multiprocessing

        multiprocessing.freeze_support()
    try:
        with console.plain_warnings():
            # On Windows, Typer would expand the wildcards and variables in a program's arguments.
            app(prog_name="anygpu", windows_expand_args=sys.argv[1:2] != ["exec"])
    except Error as error:
        console.error(console.with_options(str(error)))
        sys.exit(1)
    except MemoryError as error:
        console.error(f"out of memory. {error}")
        sys.exit(1)
