"""Serves programs that choose providers through `SessionOptions`, as those for Windows ML do."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anygpu.ort.factory import register
from anygpu.ort.standin.choice import CUDA, DML, OURS, for_us
from anygpu.ort.standin.offers import replace_everywhere
from anygpu.ort.standin.state import STATE, called_by_anygpu


class _AsDirectml:
    """One of our devices, under the name that a program looks for."""

    ep_name = DML

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


def _after_registering(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        register()
        return method(*arguments, **keywords)

    return call


def patch(native: Any) -> None:
    options, listed = native.SessionOptions, native.get_ep_devices
    add_named, add_devices = options.add_provider, options.add_provider_for_devices

    @functools.wraps(listed)
    def get_ep_devices() -> list[Any]:
        if called_by_anygpu():
            return list(listed())
        register()
        devices = [x for x in listed() if x.ep_name != DML]
        return [*devices, *(_AsDirectml(x) for x in devices if x.ep_name == OURS)]

    @functools.wraps(add_devices)
    def add_for_devices(self: Any, devices: Sequence[Any], given: Mapping[str, str]) -> None:
        real = [x._real if isinstance(x, _AsDirectml) else x for x in devices]
        is_disguised = any(isinstance(x, _AsDirectml) for x in devices)
        add_devices(self, real, for_us(given) if is_disguised else given)

    @functools.wraps(add_named)
    def add_provider(self: Any, name: str, given: Mapping[str, str]) -> None:
        if name not in (DML, OURS) and not (name == CUDA and STATE.settings.all):
            add_named(self, name, given)
            return
        register()
        first = next(x for x in listed() if x.ep_name == OURS)
        add_devices(self, [first], {} if name == CUDA else for_us(given))

    replace_everywhere(listed, get_ep_devices)
    options.add_provider, options.add_provider_for_devices = add_provider, add_for_devices
    for name in ("set_provider_selection_policy", "set_provider_selection_policy_delegate"):
        setattr(options, name, _after_registering(getattr(options, name)))
