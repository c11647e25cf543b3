"""Direct3D 12, Metal, CUDA and Vulkan, through SlangPy's devices.

Importing SlangPy is slow, so `adapter` and `cuda` do it only where they need a device.
"""
