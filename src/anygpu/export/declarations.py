"""Prints the headers that give the runtime what Python knows, so that no fact is written twice."""

import ctypes
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

from anygpu import limits
from anygpu.backends import base, pacing, quirks
from anygpu.backends.base import Capabilities, Feature, MatrixShape
from anygpu.backends.spirv import FLOAT_WIDTHS, FloatMode
from anygpu.backends.vulkan import adapter, constants, flags, functions, structures
from anygpu.backends.vulkan.declare import TYPES, Structure
from anygpu.backends.vulkan.float_controls import OF_FLOAT16, TIED
from anygpu.export import sizes, weights
from anygpu.export.literals import macro, string
from anygpu.ops.known import LARGEST
from anygpu.runtime.device.choice import POLICIES
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT

_C_TYPES = {
    **{"char": "char", "u8": "uint8_t", "i32": "int32_t", "u32": "uint32_t", "u64": "uint64_t"},
    **{"f32": "float", "size": "size_t", "ptr": "void *", "result": "int32_t", "void": "void"},
}
_OBJECTS = """Semaphore Buffer DescriptorSetLayout PipelineLayout ShaderModule PipelineCache
    DescriptorPool CommandPool"""
_OF_AN_INSTANCE = """DestroyInstance EnumeratePhysicalDevices EnumerateDeviceExtensionProperties
    GetPhysicalDeviceProperties2 GetPhysicalDeviceFeatures2 GetPhysicalDeviceMemoryProperties
    GetPhysicalDeviceQueueFamilyProperties GetPhysicalDeviceCooperativeMatrixPropertiesKHR
    CreateDevice GetDeviceProcAddr"""
_OF_A_DEVICE = """DestroyDevice GetDeviceQueue QueueSubmit QueueWaitIdle GetSemaphoreCounterValue
    WaitSemaphores GetBufferMemoryRequirements AllocateMemory FreeMemory BindBufferMemory MapMemory
    GetBufferDeviceAddress GetPipelineCacheData CreateComputePipelines DestroyPipeline
    ResetDescriptorPool AllocateDescriptorSets UpdateDescriptorSets ResetCommandPool
    AllocateCommandBuffers BeginCommandBuffer EndCommandBuffer CmdBindPipeline CmdBindDescriptorSets
    CmdDispatch CmdCopyBuffer CmdCopyImageToBuffer CmdCopyBufferToImage CmdPipelineBarrier"""
_FUNCTIONS = {
    "INSTANCE": _OF_AN_INSTANCE.split(),
    "DEVICE": [
        *_OF_A_DEVICE.split(),
        *(x + y for x in ("Create", "Destroy") for y in _OBJECTS.split()),
    ],
}
_KINDS = {0: "other", **constants.PHYSICAL_DEVICE_TYPES}
_WORD = 4


@functools.cache
def fixed_files() -> dict[str, str]:
    files = sorted(resources.files("anygpu.export").joinpath("c").iterdir(), key=str)
    return {x.name: x.read_text(encoding="utf-8") for x in files}


def bits(features: Iterable[Feature]) -> int:
    return sum(1 << [*Feature].index(feature) for feature in features)


def matrix(shape: MatrixShape) -> tuple[int, ...]:
    types = {name: number for number, name in constants.COMPONENT_TYPES.items()}
    return shape.m, shape.n, shape.k, types[shape.operand], types[shape.accumulator]


def _header(name: str, purpose: str, lines: Iterable[str]) -> str:
    guard = name.upper().replace(".", "_")
    return "\n".join(
        [f"// {purpose}", "", f"#ifndef {guard}", f"#define {guard}", "", *lines, "", "#endif", ""]
    )


def _constants() -> Iterator[str]:
    numbers = {
        **{name: getattr(base, name) for name in ("ALIGNMENT", "PARAMETER_BYTES", "GRID_WIDTH")},
        **{
            f"MOST_{x}_ITERATIONS": getattr(limits, f"MOST_{x}_ITERATIONS")
            for x in ("COUNTED", "OPEN")
        },
        "TENSOR_ALIGNMENT": TENSOR_ALIGNMENT,
        "MOST_BINDINGS": Capabilities.buffers,
        "MOST_KNOWN": LARGEST,
        "FIRST_BUDGET": float(pacing.budget(Capabilities())),
        "COST_OF_A_BYTE": 2 * pacing.COST_OF_AN_ELEMENT // _WORD,
        "WEIGHTS_MAGIC": string(weights.MAGIC),
        "WEIGHTS_VERSION": weights.VERSION,
        **{feature.name: f"{bits([feature])}u" for feature in Feature},
        **{kind.upper(): number for number, kind in _KINDS.items()},
        "KINDS": len(_KINDS),
        **{name: number for number, name in enumerate(sizes.OPERATIONS.values())},
        "OPERATIONS": len(sizes.OPERATIONS),
    }
    yield from (f"#define AGPU_{name} {value}" for name, value in numbers.items())
    yield macro("AGPU_FEATURE_NAMES", map(string, Feature))
    places = {
        k: tuple(x.index(y) + 1 if y in x else 0 for y in _KINDS.values())
        for k, x in POLICIES.items()
    }
    yield macro("AGPU_POLICIES", ((string(name), x) for name, x in places.items()))


def _structure(kind: Any) -> Iterator[str]:
    names = {ctype: name for name, ctype in reversed(TYPES.items())}
    if kind.structure_type is not None:
        yield f"#define VK_TYPE_{kind.__name__} {kind.structure_type}"
    yield "typedef struct {"
    for field, ctype in kind._fields_:
        is_array = issubclass(ctype, ctypes.Array)
        name = names[ctype._type_ if is_array else ctype]
        declared = "const void *" if name == "ptr" else f"{_C_TYPES.get(name, f'Vk{name}')} "
        length = f"[{ctype._length_}]" if is_array else ""
        yield f"    {declared}{re.sub('^_', 'skipped', field)}{length};"
    yield f"}} Vk{kind.__name__};"


def _features() -> Iterator[str]:
    _, holders = flags.feature_chain(flags.FEATURE_STRUCTURES)
    extensions = {kind: name for name, kind in flags.FEATURE_STRUCTURES.items()}
    head = structures.PhysicalDeviceFeatures2
    types = [
        (head.structure_type, "NULL"),
        *((x.sType, string(extensions.get(type(x)))) for x in holders[1:]),
    ]
    yield macro("AGPU_FEATURE_STRUCTURES", types)
    used = {k: x for k, x in flags.FLAGS.items() if k is not Feature.BFLOAT16_MATRIX}
    rows = []
    for flag in dict.fromkeys(
        [flags.TIMELINE, *flags.IN_UNIFORMS.values(), *itertools.chain(*used.values())]
    ):
        number = next(number for number, x in enumerate(holders) if hasattr(x, flag))
        offset = getattr(type(holders[number]), flag).offset + (
            0 if number else head.features.offset
        )
        rows.append(
            (string(flag), bits(k for k, x in used.items() if flag in x), number, offset // _WORD)
        )
    yield macro("AGPU_FEATURE_FLAGS", rows)


def _quirks() -> Iterator[Any]:
    """A row for a vendor and a driver comes before those for either, and for neither."""
    for vendor, driver in itertools.product([*quirks.Vendor, 0], [*quirks.Driver, 0]):
        own, general = (
            dataclasses.replace(quirks.of(vendor, x), spills=(), waves=None) for x in (driver, 0)
        )
        if not driver or own != general:
            truths = own.full_subgroups, own.keeps_subnormals, own.second_choice
            yield int(vendor), int(driver), own.registers, own.subgroup, bits(own.without), *truths


def _float_modes() -> Iterator[Any]:
    def word(field: str) -> int:
        return int(getattr(structures.PhysicalDeviceFloatControlsProperties, field).offset) // _WORD

    def offered(mode: FloatMode, width: int) -> tuple[int, int]:
        return word(f"shader{mode.name}Float{width}"), 1

    triggers, special = {x: k for k, x in FLOAT_WIDTHS.items()}, FloatMode.SignedZeroInfNanPreserve
    for width, trigger in triggers.items():
        yield trigger, *special.value, width, False, (offered(special, width),)
    for (mode, independence), (value, widths) in itertools.product(
        OF_FLOAT16.items(), TIED.items()
    ):
        needs = (word(independence), value), *(offered(mode, width) for width in widths)
        for width in widths:
            yield triggers[16], *mode.value, width, mode is FloatMode.DenormPreserve, needs


def _vulkan() -> Iterator[str]:
    yield from ("#include <stddef.h>", "#include <stdint.h>", "")
    numbers = {k: x for k, x in vars(constants).items() if k.isupper() and isinstance(x, int)}
    yield from (f"#define VK_{name} ({x})" for name, x in numbers.items())
    for kind in vars(structures).values():
        if isinstance(kind, type) and issubclass(kind, Structure):
            yield from _structure(kind)
    for name in ["CreateInstance", *itertools.chain(*_FUNCTIONS.values())]:
        result, *parameters = (_C_TYPES[x] for x in functions.signature_of(name))
        yield f"typedef {result} (*PFN_vk{name})({', '.join(parameters)});"
    for owner, names in _FUNCTIONS.items():
        yield " \\\n    ".join([f"#define {owner}_FUNCTIONS(X)", *(f"X({x})" for x in names)])
    yield f"#define AGPU_SHARE_OF_WAVES {adapter.SHARE_OF_WAVES}"
    yield from _features()
    yield macro("AGPU_QUIRKS", _quirks())
    yield macro("AGPU_FLOAT_MODES", _float_modes())


def headers() -> dict[str, str]:
    purposes = {
        "anygpu_constants.h": ("The runtime's limits and tables.", _constants()),
        "anygpu_vulkan_api.h": (
            "What the runtime uses of Vulkan, and what it knows of drivers.",
            _vulkan(),
        ),
    }
    return {name: _header(name, *x) for name, x in purposes.items()}
