"""A shader has only those of the library's functions that it can reach."""

import pytest

from anygpu.kernels.codegen.builder import template
from anygpu.kernels.codegen.pruning import Library

TEXT = """
int inner(int x) { return x; }
float inner(float x) { return x; }
int outer(int x,
    int y)
{
    if (x > y)
    {
        return inner(x); // and not unused(x)
    }
}
int unused(int x)
{
    return outer(x, x);
}
int in_macro() { return 1; }
#define MACRO in_macro()
"""


def test_callees_and_overloads_stay_on_their_lines():
    unused = "int unused(int x)\n{\n    return outer(x, x);\n}"
    assert Library(TEXT).needed_by("y = outer(1, 2);") == TEXT.replace(unused, "\n" * 3)
    assert "inner" not in Library(TEXT).needed_by("// outer")


@pytest.mark.parametrize("name", ["access", "formats", "math", "random"])
def test_functions_are_left_out_whole(name):
    text = template(f"codegen/{name}.slang")
    pruned = Library(text).needed_by("")
    assert len(pruned) < len(text)
    assert pruned.count("{") == pruned.count("}") and pruned.count("(") == pruned.count(")")
