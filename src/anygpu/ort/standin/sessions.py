"""Puts our provider into the program's sessions.

The patch is on the method behind both the constructor and `set_providers`. The class stays the
same, so earlier imports of it, its subclasses and `isinstance` all go on working.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from anygpu.ort.factory import register
from anygpu.ort.standin import forks
from anygpu.ort.standin.choice import CPU, CUDA, OURS, ProviderChoice, Providers, choose
from anygpu.ort.standin.state import STATE, called_by_anygpu


def patch(classes: Any, installed: Callable[[], list[str]]) -> None:
    create = classes.InferenceSession._create_inference_session

    @functools.wraps(create)
    def create_served(session: Any, providers: Any, provider_options: Any, *rest: Any) -> None:
        forks.forget(session)
        asked = _parse(classes, providers, provider_options)
        choice = None
        if asked is not None and _is_open_to_us(session, providers):
            choice = choose(asked, installed(), STATE.settings)
        if choice is None:
            create(session, providers, provider_options, *rest)
            return

        def create_with(chosen: Providers) -> None:
            create(session, list(chosen), list(chosen.values()), *rest)

        others = {name: options for name, options in choice.providers.items() if name != OURS}
        if not forks.may_use_device():
            create_with(others)
            return
        session._fallback_providers = [CPU]  # the constructor reads this after any failure
        register()
        with _optimized_model_saved(session, lambda: create_with(others)):
            create_with(choice.providers)
        _disguise(session, choice)
        forks.remember(session)

    classes.InferenceSession._create_inference_session = create_served


def _parse(classes: Any, providers: Any, provider_options: Any) -> Providers | None:
    """None if they are malformed, which is for ONNX Runtime to say."""
    try:
        names, options = classes.check_and_normalize_provider_args(
            providers, provider_options, _Everything()
        )
    except ValueError:
        return None
    return dict(zip(names, options, strict=True))


class _Everything:
    """Keeps ONNX Runtime from warning twice that a provider is missing."""

    def __contains__(self, name: object) -> bool:
        return True


def _is_open_to_us(session: Any, providers: Any) -> bool:
    if providers and providers is getattr(session, "_fallback_providers", None):
        return False  # ONNX Runtime is retreating from a provider that failed
    options = session._sess_options
    if not providers and options is not None and options.has_providers():
        return False
    return not called_by_anygpu()


@contextmanager
def _optimized_model_saved(session: Any, create_without_us: Callable[[], None]) -> Iterator[None]:
    """ONNX Runtime refuses to save a graph that we have compiled, so another session saves it."""
    options = session._sess_options
    path = options.optimized_model_filepath if options is not None else ""
    if not path:
        yield
        return
    create_without_us()
    session._sess_options = options
    options.optimized_model_filepath = ""
    try:
        yield
    finally:
        options.optimized_model_filepath = path


def _disguise(session: Any, choice: ProviderChoice) -> None:
    options = session._provider_options | choice.aliases
    if CUDA in choice.aliases:
        options[CUDA] = {"device_id": "0"} | options[CUDA]  # as the real one always tells
    session._providers = choice.shown(session._providers)
    session._provider_options = {name: options.get(name, {}) for name in session._providers}
