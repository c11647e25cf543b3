"""The references that results are held against, and how their disagreements are settled."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from anygpu.qualify.isolation import Failure, Isolated
from anygpu.qualify.reference.matching import Match, Tolerance, Values, is_float
from anygpu.qualify.reference.rewrites import INTEGER_PRODUCTS, int8_to_uint8, upcast_to_float32
from anygpu.qualify.reference.subject import OWN, Subject
from anygpu.session.session import Session

_LOG_ONLY_FATAL = 4


def _unoptimised(path: Path, feeds: Values) -> Values:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _LOG_ONLY_FATAL
    session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = [x.name for x in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def _unsigned(path: Path, feeds: Values) -> Values:
    proto = onnx.load(path, load_external_data=False)
    int8_to_uint8(proto.graph)
    onnx.save(proto, rewritten := path.with_suffix(".unsigned.onnx"))
    return _unoptimised(rewritten, feeds)


def _widened(path: Path, feeds: Values) -> Values:
    proto = onnx.load(path, load_external_data=False)
    types = {x.name: x.type.tensor_type.elem_type for x in proto.graph.output}
    upcast_to_float32(proto.graph)
    onnx.save(proto, wide := path.with_suffix(".wide.onnx"))
    feeds = {k: x.astype("f4") if is_float(x) and x.itemsize == 2 else x for k, x in feeds.items()}
    return {
        name: x.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name]))
        if types[name] and is_float(x)
        else x
        for name, x in _unoptimised(wide, feeds).items()
    }


def _definitions(path: Path, feeds: Values) -> Values:
    cast(dict[str, Any], sys.modules)["onnxruntime"] = None  # or the session would use it
    return Session(path, "cpu").run(feeds)


def _specification(path: Path, feeds: Values) -> Values:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(path))
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


UNOPTIMISED = "ONNX Runtime's CPU provider, unoptimised"
UNSIGNED = f"{UNOPTIMISED}, with int8 products in uint8"
WIDENED = "ONNX Runtime's CPU provider in float32"
DEFINITIONS = "anygpu's NumPy definitions"
SPECIFICATION = "onnx.reference"

_ORACLES: dict[str, Callable[[Path, Values], Values]] = {
    UNOPTIMISED: _unoptimised,
    UNSIGNED: _unsigned,
    WIDENED: _widened,
    DEFINITIONS: _definitions,
    SPECIFICATION: _specification,
}


class _Oracle:
    def run(self, name: str, path: Path, feeds: Values) -> Values:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            outputs = _ORACLES[name](path, feeds)
        return {key.removesuffix(OWN): value for key, value in outputs.items()}


class Oracles(contextlib.ExitStack):
    """Each runs in a process of its own, which loads no driver."""

    def __init__(self, subject: Subject, timeout: float, has_onnxruntime: bool) -> None:
        super().__init__()
        self._subject = subject
        self._workers = {
            name: self.enter_context(Isolated(_Oracle, subject.folder, timeout))
            for name in _ORACLES
        }
        has_products = any(node.op_type in INTEGER_PRODUCTS for node in subject.all_nodes)
        providers = [UNSIGNED] * has_products + [UNOPTIMISED]
        self._candidates = providers * has_onnxruntime + [DEFINITIONS, SPECIFICATION]
        self._seconds = [WIDENED] * (has_onnxruntime and subject.half) + [SPECIFICATION]
        self.primary: str | None = None

    def choose(self, feeds: Values) -> list[Failure]:
        """Make the first that can run the model the primary one. Gives the others' failures."""
        failures = []
        for name in self._candidates:
            try:
                self.run(feeds, oracle=name)
            except Failure as failure:
                failures.append(failure)
                if failure.bad_input:  # onnx.reference checks nothing
                    break
            else:
                self.primary = name
                break
        return failures

    def run(
        self,
        feeds: Values,
        outputs: Iterable[str] | None = None,
        fed: Values | None = None,
        oracle: str | None = None,
    ) -> Values:
        """`outputs`, or the model's own, where nodes read `fed` in place of what others compute."""
        name, subject = oracle or self.primary, self._subject
        assert name is not None
        whole = outputs is None and not fed and name not in (UNSIGNED, WIDENED)
        path = subject.path if whole else subject.copy(outputs or subject.outputs, fed)
        return self._workers[name].call(_Oracle.run, name, path, feeds | (fed or {}))

    def settle(
        self,
        tolerance: Tolerance,
        actual: Values,
        matches: dict[str, Match],
        feeds: Values,
        fed: Values,
    ) -> dict[str, Match]:
        """The primary one is wrong in places, so an output that another agrees with is right."""
        matches = dict(matches)
        for name in list(self._seconds):
            disputed = [output for output, match in matches.items() if not match.good]
            if not disputed or name == self.primary:
                continue
            try:
                second = tolerance.compare_all(actual, self.run(feeds, disputed, fed, name))
            except Failure:
                self._seconds.remove(name)
                continue
            for output, match in second.items():
                if match.good:
                    detail = f"{match.detail} by {name}, though the reference disagrees"
                    matches[output] = match._replace(detail=detail)
        return matches
