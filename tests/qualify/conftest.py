"""Models from text, and the command on a machine with planted faults."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.cli.conftest import cli

__all__ = ["cli"]

PLANTED = Path(__file__).with_name("planted.py")


@pytest.fixture
def model(tmp_path):
    """Save a graph with random weights of the given shapes. A node is named after its output."""

    def save(text, **weights):
        header = '<ir_version: 10, opset_import: ["": 17, "ai.onnx.ml": 3]>'
        proto = onnx.parser.parse_model(f"{header} test {text}")
        generator = np.random.default_rng(0)
        for name, given in weights.items():
            drawn = isinstance(given, tuple)
            array = generator.standard_normal(given, np.float32) if drawn else given
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        for node in proto.graph.node:
            node.name = f"/{node.output[0]}/{node.op_type}"
        onnx.save(proto, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.fixture
def qualify(tmp_path):
    def run(*arguments, plant="", **variables):
        report = tmp_path / "report.json"
        command = [sys.executable, PLANTED, "qualify", *arguments, "--seconds=0", "--json", report]
        environment = os.environ | variables | {"PLANT": plant}
        ended = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
        assert report.exists(), ended.stderr
        [machine] = json.loads(report.read_text())["machines"]
        results = {x["contender"]["id"]: x for x in machine["results"]}
        return SimpleNamespace(
            status=ended.returncode,
            out=ended.stdout,
            text=report.read_text(),
            machine=machine,
            results=results,
            gpu=results.get("vulkan:0"),
        )

    return run
