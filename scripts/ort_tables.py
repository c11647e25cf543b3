"""Write the layout of ONNX Runtime's C structures from its headers: `python scripts/ort_tables.py`.

The structures only ever grow, so a member's place holds in every later version.
"""

import json
import re
import shutil
from pathlib import Path

import conda
from environment import CACHE, ROOT, build_once

TABLES = ROOT / "src/anygpu/ort/capi/tables.json"
PREFIX = CACHE / "onnxruntime-headers"
HEADERS = PREFIX / "include/onnxruntime/core/session"
PACKAGES = ["onnxruntime-cpp=1.24.2=*_cpu"]
STRUCTURES = (
    *("OrtApi", "OrtEpApi", "OrtModelEditorApi"),
    *("OrtAllocator", "OrtDataTransferImpl", "OrtEp", "OrtEpFactory", "OrtNodeComputeInfo"),
)
# By the names of ctypes. What is not listed is an enumeration.
RESULTS = {
    "void": None,
    "const char*": "c_char_p",
    **{f"{name}_t": f"c_{name}" for name in ("uint32", "int64", "uint64")},
    "size_t": "c_size_t",
    "bool": "c_bool",
}


def bring_headers() -> None:
    def create() -> None:
        conda.create(PREFIX, PACKAGES, "ONNX Runtime's headers", "--no-deps")
        shutil.rmtree(PREFIX / "lib", ignore_errors=True)

    build_once(PREFIX, PACKAGES, create)


def member(declaration: str) -> tuple[str, list] | None:
    """A function's name, with its number of arguments and its result."""
    plain = re.sub(r"\b_[A-Z]\w*_(\((?:[^()]|\([^()]*\))*\))?\s", "", " ".join(declaration.split()))
    plain = re.sub(r"ORT_CLASS_RELEASE\((\w+)\)", r"ORT_API_T(void, Release\1, it)", plain)
    plain = plain.replace("ORT_API2_STATUS(", "ORT_API_T(OrtStatus*, ")
    plain = re.sub(r"^(.*?)\(ORT_API_CALL\s*\*\s*(\w+)\)\(", r"ORT_API_T(\1, \2, ", plain)
    if (call := re.match(r"ORT_API_T\(([^)]*)\)", plain)) is None:
        return None
    result, name, *arguments = (x.strip() for x in call[1].split(","))
    kind = RESULTS.get(result, "c_void_p" if result.endswith("*") else "c_int")
    return name, [sum(x not in ("", "void") for x in arguments), kind]


def tables(headers: Path = HEADERS) -> str:
    text = "".join((headers / f"onnxruntime_{x}_api.h").read_text("utf-8") for x in ("c", "ep_c"))
    text = re.sub(r"(?ms)/\*.*?\*/|//[^\n]*|^#[^\n]*", "", text)
    written = []
    for structure in STRUCTURES:
        body = re.search(rf"(?s)struct {structure} \{{(.*?)\n\}}", text)[1]
        members = filter(None, map(member, body.split(";")))
        lines = ",\n".join(f'  "{name}": {json.dumps(signature)}' for name, signature in members)
        written.append(f'"{structure}": {{\n{lines}\n}}')
    return "{\n" + ",\n".join(written) + "\n}\n"


if __name__ == "__main__":
    bring_headers()
    TABLES.write_text(tables(), encoding="utf-8")
