"""`anygpu chat`: a conversation with a language model."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import anygpu
from anygpu.cli import console, options
from anygpu.errors import CancelledError, InputError


@contextlib.contextmanager
def _interruptible() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that it falls between two tokens. A second one raises."""

    def interrupt(*_: object) -> None:
        cancel.set()
        signal.signal(signal.SIGINT, usual)

    cancel, usual = threading.Event(), signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, interrupt)
    try:
        with contextlib.suppress(CancelledError):
            yield cancel
    finally:
        signal.signal(signal.SIGINT, usual)


def _setting(help: str) -> Any:
    return typer.Option(help=f"{help} By default, the model's own.", show_default=False)


def chat(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, or hf://owner/repository[/folder].")
    ],
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply, in tokens.")] = None,
    temperature: Annotated[float | None, _setting("0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _setting("Draw among this many tokens.")] = None,
    top_p: Annotated[float | None, _setting("Draw among this share of the probability.")] = None,
    repetition_penalty: Annotated[float | None, _setting("Over 1 discourages repeats.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = options.PrecisionName.MODEL,
    fallback: options.Fallback = True,
) -> None:
    """Chat with a language model. Ctrl-C stops a reply, and Ctrl-D ends the chat."""
    loaded = anygpu.LanguageModel(model, device, precision.value, fallback)
    conversation = loaded.chat(
        system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows' console edits lines by itself
            import readline  # noqa: F401
        console.note(f"loading onto {loaded.device.info.name}")
    loaded.prepare(**conversation.settings)
    while True:
        try:
            text = input("> " if is_terminal else "")
        except (EOFError, KeyboardInterrupt):
            console.say_piece("\n" * is_terminal)
            return
        try:
            with _interruptible() as cancel:
                for piece in conversation.send(text, cancel=cancel) if text.strip() else ():
                    console.say_piece(piece)
            console.say_piece("\n")
        except InputError as error:
            if not is_terminal:
                raise
            console.error(str(error))
