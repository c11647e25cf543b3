"""Turns short declarations of C structures and functions into ctypes."""

import ctypes
import itertools
import re
from collections.abc import Sequence
from typing import Any

TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "u8": ctypes.c_uint8,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "f32": ctypes.c_float,
    "size": ctypes.c_size_t,
    "ptr": ctypes.c_void_p,
}


class Structure(ctypes.Structure):
    """Fills in its own `sType`. A pointer field takes a ctypes object, and keeps it alive."""

    structure_type: int | None = None
    pointers: frozenset[str] = frozenset()

    def __init__(self, **fields: Any) -> None:
        self._targets = []
        if self.structure_type is not None:
            self.sType = self.structure_type
        for name, value in fields.items():
            if not hasattr(type(self), name):
                raise AttributeError(f"{type(self).__name__} has no field {name}")
            self._targets.append(value)
            if name in self.pointers and not isinstance(value, int | None):
                value = ctypes.addressof(value)
            setattr(self, name, value)


def structure(name: str, structure_type: int | None, layout: str) -> Any:
    """`layout` is like "u32 count flags; ptr pItems; char name[256]". `_` is a field we skip."""
    if structure_type is not None:
        layout = f"u32 sType; ptr pNext; {layout}"
    fields: list[tuple[str, Any]] = []
    for group in layout.split(";"):
        kind, *members = group.split()
        for member in members:
            field, *count = re.findall(r"\w+", member)
            ctype = TYPES[kind] * int(count[0]) if count else TYPES[kind]
            fields.append((f"_{len(fields)}" if field == "_" else field, ctype))
    pointers = frozenset(field for field, ctype in fields if ctype is ctypes.c_void_p)
    attributes = {"_fields_": fields, "structure_type": structure_type, "pointers": pointers}
    TYPES[name] = type(name, (Structure,), attributes)
    return TYPES[name]


def array(items: Sequence[Any], kind: str | None = None) -> Any:
    """A C array of structures, or of numbers of type `kind`, that keeps its items alive."""
    result = ((TYPES[kind] if kind else type(items[0])) * len(items))(*items)
    result.items = items
    return result


def strings(items: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))


def text(item: str) -> Any:
    return ctypes.create_string_buffer(item.encode(errors="replace"))


def chain(*links: Any) -> Any:
    """Link structures through `pNext`, and return the first."""
    for link, following in itertools.pairwise(links):
        link.pNext = ctypes.addressof(following)
        link.following = following
    return links[0]
