"""The classes of GPU that a model is exported for, the best first."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from anygpu.backends.base import Capabilities, Feature
from anygpu.backends.profiles import PROFILES
from anygpu.errors import InputError

_INTEGERS = frozenset({Feature.INTEGER_DOT_PRODUCT})


class Profile(NamedTuple):
    name: str
    capabilities: Capabilities
    tuned: int  # how many plans of each stage are made for speed
    is_wide: bool = False  # it keeps float32 under `fp16`, and so takes over after an overflow
    least_cores: int = 0
    shader_model: str | None = None  # for Direct3D 12


def _vulkan(name: str, cores: int, tuned: int, has_dot: bool = True, **more: int) -> Profile:
    features = PROFILES[name].features | (_INTEGERS if has_dot else frozenset())
    capabilities = replace(PROFILES[name], features=features, cores=cores, binding_range=2**31)
    return Profile(name, capabilities, tuned, not has_dot, **more)  # type: ignore[arg-type]


def _direct3d(name: str, model: str, tuned: int, *features: Feature) -> Profile:
    has_waves = Feature.SUBGROUPS in features
    capabilities = Capabilities(
        frozenset(features), 1024, binding_range=2**31, subgroup=32 * has_waves
    )
    return Profile(f"d3d12-{name}", capabilities, tuned, not has_waves, shader_model=model)


# A plan suits a number of cores, and GPUs of the first class have from 14 to 170.
ALL = [
    _vulkan("matrices-16x8x16", 132, 6, least_cores=64),
    _vulkan("matrices-16x8x16", 28, 6),
    _vulkan("matrices-16x16x16", 24, 5),
    _vulkan("matrices-8x16x16", 16, 5),
    _vulkan("subgroups-32", 24, 5),
    _vulkan("float16", 16, 4),
    _vulkan("addresses", 16, 3, has_dot=False),
    _vulkan("int64", 16, 2, has_dot=False),
    _vulkan("floor", 16, 2, has_dot=False),
    _direct3d("waves-32", "sm_6_6", 4, Feature.INT64, Feature.FLOAT16, Feature.SUBGROUPS),
    _direct3d("int64", "sm_6_0", 3, Feature.INT64),
    _direct3d("floor", "sm_6_0", 2),
]
NAMES = list(dict.fromkeys(x.name for x in ALL))


def named(names: Collection[str]) -> list[Profile]:
    """Or all. Each API keeps a wide one."""
    if unknown := [name for name in names if name not in NAMES]:
        raise InputError(f"--profile takes one of {', '.join(NAMES)}, not {unknown[0]!r}")
    wanted = {*(names or NAMES)}
    for prefix, wide in (("", "addresses"), ("d3d12-", "d3d12-int64")):
        own = [x for x in ALL if x.name in wanted and bool(x.shader_model) == bool(prefix)]
        if own and not any(x.is_wide for x in own):
            wanted.add(wide)
    return [x for x in ALL if x.name in wanted]
