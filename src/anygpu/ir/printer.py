"""Prints a graph, one value a line."""

from collections.abc import Mapping

from anygpu.ir.graph import CONSTANT, Value, walk


def format_graph(outputs: Mapping[str, Value]) -> str:
    names: dict[Value, str] = {}
    lines = []
    for value in walk(outputs.values()):
        names[value] = f"%{len(names)}"
        if value.op is CONSTANT:
            arguments = [str(value.attrs["array"].tolist()) if value.size in range(9) else "..."]
        else:
            arguments = [names[x] for x in value.inputs]
            arguments += [f"{name}={attr}" for name, attr in value.attrs.items()]
        line = (
            f"{names[value]}: {value.dtype}{list(value.shape)} = {value.op}({', '.join(arguments)})"
        )
        lines.append(f"{line}  # {', '.join(value.origin)}" if value.origin else line)
    lines += [f"{name} = {names[value]}" for name, value in outputs.items()]
    return "\n".join(lines)
