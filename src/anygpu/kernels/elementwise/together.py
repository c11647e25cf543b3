"""Launches several small, independent element-wise problems as one dispatch."""

from collections.abc import Sequence

from anygpu.ir import sizes
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import declare
from anygpu.kernels.elementwise.elementwise import THREADS, generate, launch, width_of
from anygpu.kernels.problem import Launch, Problem


def is_small(problem: Problem) -> bool:
    """Whether it leaves cores idle, so that starting it costs more than its work. Only a hint."""
    items = problem.guards.example(problem.root.size // width_of(problem))
    return items is not None and items <= problem.capabilities.cores * THREADS


def together(problems: Sequence[Problem]) -> Launch:
    """Each has whole workgroups of its own, so no workgroup takes two branches."""
    builder, statements = Builder(problems[0]), []
    if len(problems) == 1:
        return launch(builder, generate(builder, "compute"))
    start: Size = 0
    for number, problem in enumerate(problems):
        builder.problem = problem
        items = generate(builder, f"compute{number}")
        own = f"item - {builder.size(start)}"
        inside = f"uint({own}) < uint({builder.size(items)})"
        statements.append(f"{'else ' * bool(number)}if ({inside}) compute{number}({own});")
        start += sizes.round_up(items, THREADS)
    declare(builder, "void compute(int item)", statements)
    return launch(builder, start)
