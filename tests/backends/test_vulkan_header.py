"""Our declarations of Vulkan are those of Khronos's header, as a C++ compiler reads it."""

import ctypes
import re
import subprocess
from pathlib import Path

from anygpu.backends.vulkan import constants, functions, structures
from anygpu.backends.vulkan.declare import TYPES, Structure

HEADERS = Path(__file__).parents[2] / ".cache" / "headers" / "include"

PRELUDE = """
#include <cstddef>
#include <type_traits>
#include <vulkan/vulkan_core.h>
template <class T> constexpr size_t bytes = sizeof(T);
template <> constexpr size_t bytes<void> = 0;
template <size_t...> struct Sizes;
template <class R, class... A> Sizes<bytes<R>, bytes<A>...> *sizes_of(R (*)(A...));
"""


def broken(conditions):
    """Those that do not hold, or that name what the header lacks."""
    lines = [f"static_assert({condition});" for condition in conditions]
    assert lines and HEADERS.exists(), "scripts/test.py installs the headers"
    command = ["g++", "-std=c++17", "-fsyntax-only", "-I", HEADERS, "-xc++", "-"]
    source = "\n".join([PRELUDE, "#line 1", *lines])
    errors = subprocess.run(command, input=source, text=True, capture_output=True).stderr
    numbers = re.findall(r"<stdin>:(\d+):\d+: (?:fatal )?error", errors)
    return [conditions[int(number) - 1] for number in dict.fromkeys(numbers)]


def header():
    return (HEADERS / "vulkan" / "vulkan_core.h").read_text()


def declared():
    kinds = (x for x in vars(structures).values() if isinstance(x, type))
    return [x for x in kinds if issubclass(x, Structure) and x is not Structure]


def test_structures_have_its_layout():
    """We flatten a few nested structures, whose fields then count only towards the size."""
    conditions, bodies = [], dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", header(), re.S))
    for kind in declared():
        name = f"Vk{kind.__name__}"
        members = re.findall(r"(\w+)(?:\[\w+\])?;", bodies[name])
        conditions.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        for field in (field for field, _ in kind._fields_ if field in members):
            ours = getattr(kind, field)
            conditions.append(f"offsetof({name}, {field}) == {ours.offset}")
            conditions.append(f"sizeof({name}::{field}) == {ours.size}")
    assert not broken(conditions)


def test_structures_have_its_types():
    names = {x.replace("_", ""): x for x in re.findall(r"VK_STRUCTURE_TYPE_(\w+) =", header())}
    typed = [kind for kind in declared() if kind.structure_type is not None]
    assert not broken(
        [f"VK_STRUCTURE_TYPE_{names[x.__name__.upper()]} == {x.structure_type}" for x in typed]
    )


def test_constants_have_its_values():
    numbers = {k: x for k, x in vars(constants).items() if k.isupper() and isinstance(x, int)}
    known = set(re.findall(r"\bVK_(\w+)", header()))
    full = {re.sub("_(KHR|EXT)$", "", name): name for name in known} | {x: x for x in known}
    assert not broken([f"VK_{full[name]} == {value}ll" for name, value in numbers.items()])


def test_functions_have_its_parameters():
    sizes = {name: ctypes.sizeof(kind) for name, kind in TYPES.items()} | {"void": 0, "result": 4}
    conditions = []
    for name, signature in functions._SIGNATURES.items():
        ours = ", ".join(str(sizes[kind]) for kind in signature.split())
        conditions.append(f"std::is_same_v<decltype(sizes_of(vk{name})), Sizes<{ours}> *>")
    assert not broken(conditions)


def test_a_wrong_declaration_is_found():
    wrong = ["sizeof(VkSubmitInfo) == 64", "VK_NO_SUCH_BIT == 1"]
    assert broken(["sizeof(VkBufferCopy) == 24", *wrong]) == wrong
