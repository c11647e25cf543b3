"""The little-endian records of a binary file, written by the names of their fields."""

import struct


class PackedStruct:
    """`layout` is like "I size offset; H flags", with the types of the module `struct`."""

    def __init__(self, layout: str) -> None:
        groups = [group.split() for group in layout.split(";")]
        self._types = {name: kind for kind, *names in groups for name in names}
        self._struct = struct.Struct("<" + "".join(self._types.values()))
        self.size = self._struct.size

    def __call__(self, **fields: int | bytes) -> bytes:
        """A field that is left out is zero."""
        return self._struct.pack(*(dict.fromkeys(self._types, 0) | fields).values())


def joined(parts: dict[int, bytes]) -> bytes:
    """Each part at its offset, with zeros between them."""
    whole = b""
    for offset, part in sorted(parts.items()):
        whole += bytes(offset - len(whole)) + part
    return whole


def string_table(names: list[str], start: int) -> tuple[bytes, dict[str, int]]:
    """C strings one after another, and where each is if the first is at `start`."""
    table, places = b"", {}
    for name in names:
        places[name] = start + len(table)
        table += name.encode() + b"\0"
    return table, places
