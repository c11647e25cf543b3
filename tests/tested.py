"""The device that the tests run on, which `pytest --device NAME` chooses."""

import os

VARIABLE = "ANYGPU_TEST_DEVICE"


def name():
    return os.environ.get(VARIABLE, "vulkan")


def is_native():
    return name().partition(":")[0] == "vulkan"
