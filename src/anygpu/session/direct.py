"""For a front end that checks inputs itself: the one program that a session's run came to."""

from collections.abc import Mapping
from typing import NamedTuple

from anygpu.ir.dtypes import Array
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.launcher import Launcher
from anygpu.runtime.program import Mismatch
from anygpu.session.session import Session


class Direct(NamedTuple):
    launcher: Launcher
    sources: dict[str, str]  # the model's name for each of the program's inputs
    results: list[str]  # the program's name for each of the model's outputs


def direct(session: Session, inputs: Mapping[str, Array]) -> Direct | None:
    """None unless the last run was one program that serves all inputs of these shapes."""
    stage, results = session._supervisor.runner().stage, session._loaded.results
    if (
        stage is None
        or stage.known
        or stage.seed is not None
        or not isinstance(stage.program, GpuProgram)
    ):
        return None
    given = {session._feeds.key(name): name for name in inputs}
    computed = {key: name for name, key in stage.outputs.items()}
    if not all(key in computed for key in results.values()):
        return None
    sources = {name: given[key] for name, key in stage.inputs.items()}
    try:
        launcher = Launcher(stage.program, {name: inputs[x] for name, x in sources.items()})
    except Mismatch:  # the last run was another thread's
        return None
    return Direct(launcher, sources, [computed[key] for key in results.values()])
