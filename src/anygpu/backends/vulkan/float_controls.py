"""The execution modes that hold a driver to IEEE 754, as far as it offers them."""

from collections.abc import Callable

from anygpu.backends.spirv import FloatControls, FloatMode
from anygpu.backends.vulkan import constants as c

_WIDTHS = (16, 32, 64)
# The widths that must have the same mode as float16.
TIED = {
    c.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: (16,),
    c.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: (16, 64),
    c.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: _WIDTHS,
}
# Without these, a store of float16 may truncate, stop at 65,504, or lose what is below 2^-14.
OF_FLOAT16 = {
    FloatMode.RoundingModeRTE: "roundingModeIndependence",
    FloatMode.DenormPreserve: "denormBehaviorIndependence",
}


def float_controls(
    property_of: Callable[[str], int], keeps_subnormals: bool = False
) -> FloatControls:
    def offers(mode: FloatMode, width: int) -> bool:
        return bool(property_of(f"shader{mode.name}Float{width}"))

    # NVIDIA's driver, for one, would turn `a < b ? b : a` into a maximum that drops a NaN.
    special = FloatMode.SignedZeroInfNanPreserve
    controls = {width: [(special, width)] * offers(special, width) for width in _WIDTHS}
    for mode, independence in OF_FLOAT16.items():
        widths = TIED[property_of(independence)]
        is_needed = not (keeps_subnormals and mode is FloatMode.DenormPreserve)
        if is_needed and all(offers(mode, width) for width in widths):
            controls[16] += [(mode, width) for width in widths]
    return controls
