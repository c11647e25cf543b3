"""The devices that shaders are generated for: the most that each API offers, and the floor."""

from anygpu.backends.base import Capabilities
from anygpu.backends.slang import FEATURES

PROFILES = {
    "floor": Capabilities(),
    "d3d12": Capabilities(FEATURES["d3d12"], threads=1024, subgroup=32),
    "metal": Capabilities(FEATURES["metal"], threads=1024),
    "cuda": Capabilities(
        FEATURES["cuda"], threads=1024, shared_memory=48 * 1024, subgroup=32, cores=132
    ),
}
# PyTorch's device passes fixed sizes as parameters, and DXC cannot unroll a loop over one.
PROFILES["unspecialised"] = PROFILES["d3d12"]
