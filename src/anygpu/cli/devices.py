"""`anygpu devices`: list what can run a model."""

import sys

import anygpu
from anygpu.cli import console


def devices() -> None:
    """List the GPUs that anygpu can use."""
    from anygpu.ort.variants import diagnosis
    from anygpu.runtime.choice import APIS
    from anygpu.runtime.opening import crash_of

    found = anygpu.devices()
    if found:
        _show(found)
    else:
        console.say("No GPU was found, so models will run on the CPU.")
        console.say(_driver_advice())
    others = [info for api in APIS for info in anygpu.devices(api) if info not in found]
    if others:
        names = ", ".join(f"{info.id} ({info.name})" for info in others)
        console.say(f"Through other APIs, --device also takes {names}.")
    for problem in filter(None, [*map(crash_of, found + others), diagnosis()]):
        console.warn(problem)


def _show(found: "list[anygpu.DeviceInfo]") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    headings = ("Device", "Name", "Kind", "Memory", "Driver", "Features")
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None)
    table.columns[0].no_wrap = True
    for info in found:
        memory = f"{info.memory / 2**30:.1f} GiB"
        table.add_row(info.id, info.name, info.kind, memory, info.driver, ", ".join(info.features))
    Console(markup=False, emoji=False, highlight=False).print(table)

    if all(info.kind == "software" for info in found):
        console.say(
            "There is only a software driver, which is slower than the CPU path. "
            f"Models use it only when asked to, with --device {found[0].id}."
        )
        console.say(_driver_advice())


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
