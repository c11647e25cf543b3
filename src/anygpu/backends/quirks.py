"""All that depends on who made a device. Everything else goes by capabilities."""

_VENDORS = {
    0x1002: "AMD",
    0x1010: "Imagination",
    0x106B: "Apple",
    0x10DE: "NVIDIA",
    0x13B5: "Arm",
    0x1414: "Microsoft",
    0x14E4: "Broadcom",
    0x5143: "Qualcomm",
    0x8086: "Intel",
    0x10005: "Mesa",
}


def vendor_name(vendor_id: int) -> str:
    return _VENDORS.get(vendor_id, f"0x{vendor_id:04x}")


def usual_cores(kind: str) -> int:
    """For a device that does not say how many it has."""
    return {"discrete": 32, "software": 2}.get(kind, 8)
