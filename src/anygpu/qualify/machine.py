"""Qualifies a model on this machine."""

import datetime
import platform
from collections.abc import Callable, Collection, Sequence

import numpy as np

import anygpu
from anygpu.errors import InputError
from anygpu.qualify.contenders.discovery import discover
from anygpu.qualify.contenders.trial import Conditions, ContenderTrial
from anygpu.qualify.reference.cases import make_cases, with_settings
from anygpu.qualify.reference.matching import Tolerance, Values
from anygpu.qualify.reference.oracles import Oracles
from anygpu.qualify.reference.subject import Subject
from anygpu.qualify.report.privacy import Scrubber
from anygpu.qualify.report.schema import Contender, InputInfo, MachineReport, QualifyReport, Result


def _label(contenders: Sequence[Contender]) -> str:
    devices = [x for x in contenders if x.runtime == "anygpu" and x.kind != "cpu"]
    if not devices:
        return f"{platform.system()} with no GPU"
    return max(devices, key=lambda x: x.default).name


def _set_ratios(results: Sequence[Result]) -> None:
    best = min((x.timing.median_ms for x in results if x.timing and x.sound), default=None)
    for result in results:
        if result.timing and best:
            result.timing.ratio = result.timing.median_ms / best


def qualify(
    subject: Subject,
    feeds: Values,
    made_up: Collection[str],
    *,
    precision: str,
    seconds: float,
    timeout: float,
    progress: Callable[[Contender], None],
) -> QualifyReport:
    """Of the inputs named in `made_up`, `feeds` gives the types and shapes."""
    feeds = {
        name: x.astype(object if x.dtype.kind == "U" else x.dtype.newbyteorder("="), order="C")
        for name, x in feeds.items()
    }
    feeds = with_settings(subject, feeds, made_up)
    found = discover(subject.folder, timeout)
    has_onnxruntime = any(x.runtime == "onnxruntime" for x in found.contenders)
    with Oracles(subject, timeout, has_onnxruntime) as oracles:
        failures = oracles.choose(feeds)
        if oracles.primary is None and failures[-1].bad_input:
            advice = f". Made-up values may not suit it: give files for {', '.join(made_up)}"
            raise InputError(failures[-1].message + advice * bool(made_up))
        tolerance = Tolerance(subject.half or precision == "fp16", subject.dynamic)
        cases, notes = make_cases(subject, feeds, made_up, oracles, tolerance)
        notes += [f"a reference could not run the model: {failure}" for failure in failures]
        given = Conditions(subject, oracles, cases, precision, seconds, timeout, found.variables)
        results = list(found.failures)
        for contender in found.contenders:
            progress(contender)
            results.append(ContenderTrial(contender, given).run())
    _set_ratios(results)

    machine = MachineReport(
        label=_label(found.contenders),
        share=1.0,
        system=f"{platform.system()} {platform.machine()}",
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
        anygpu=anygpu.__version__,
        reference=oracles.primary or "none",
        results=results,
        notes=notes,
    )
    Scrubber([subject.path.parent, subject.folder], subject.names).clean(machine)
    inputs = [
        InputInfo(name, str(x.dtype), list(np.shape(x)), name in made_up)
        for name, x in feeds.items()
    ]
    return QualifyReport(subject.info(), precision, inputs, [machine])
