"""`anygpu devices`: list what can run a model."""

import shutil
import sys
import textwrap

import anygpu
from anygpu.cli import console


def devices() -> None:
    """List the GPUs that anygpu can use."""
    from anygpu.ort.variants import diagnosis
    from anygpu.runtime.device.choice import APIS
    from anygpu.runtime.device.opening import crash_of

    found = anygpu.devices()
    if found:
        _show(found)
    else:
        _say("No GPU was found, so models will run on the CPU.")
        _say(_driver_advice())
    others = [info for api in APIS for info in anygpu.devices(api) if info not in found]
    if others:
        names = ", ".join(f"{info.id} ({info.name})" for info in others)
        _say(f"Through other APIs, --device also takes {names}.")
    for problem in filter(None, [*map(crash_of, found + others), diagnosis()]):
        console.warn(problem)


def _say(text: str, heading: str = "") -> None:
    """In lines that fit the terminal, and break only between words."""
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        heading,
        " " * len(heading),
        break_long_words=False,
        break_on_hyphens=False,
    )
    for line in wrapper.wrap(text):
        console.say(line)


def _show(found: "list[anygpu.DeviceInfo]") -> None:
    for info in found:
        _say(f"{info.id}  {info.name}")
        _say(f"{info.kind}, {info.memory / 2**30:.1f} GiB", "  Kind      ")
        _say(info.driver, "  Driver    ")
        _say(", ".join(info.features) or "none", "  Features  ")

    if all(info.kind == "software" for info in found):
        _say(
            "There is only a software driver, which is slower than the CPU path. "
            f"Models use it only when asked to, with --device {found[0].id}."
        )
        _say(_driver_advice())


def _driver_advice() -> str:
    if sys.platform == "darwin":
        return "A GPU needs Metal on Apple's own processors, or MoltenVK from the Vulkan SDK."
    if sys.platform == "win32":
        return (
            "A GPU needs a driver for Vulkan 1.2 or Direct3D 12. Install the current graphics "
            "driver from the GPU's maker."
        )
    return (
        "A GPU needs a driver for Vulkan 1.2 or later. On Debian and Ubuntu, install libvulkan1 "
        "and either mesa-vulkan-drivers (AMD, Intel) or NVIDIA's driver."
    )
