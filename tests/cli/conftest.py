"""Run the command line in this process, in an empty folder."""

import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

from anygpu.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["anygpu", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Result(ending.value.code, *capsys.readouterr())

    return invoke


@pytest.fixture
def run(cli):
    """`anygpu run` on Vulkan alone, which must succeed."""

    def invoke(*arguments):
        result = cli("run", *arguments, "--device", "vulkan", "--no-fallback")
        assert result.status == 0, result.err
        return result

    return invoke


@pytest.fixture
def refused(cli):
    """`anygpu run`, which must fail with one line and change no file. Returns the line."""

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def invoke(*arguments):
        before = files()
        result = cli("run", "--device", "vulkan", *arguments)
        assert (result.status, result.out) == (1, "")
        [message] = [line for line in result.err.splitlines() if not line.startswith("note: ")]
        assert message.startswith("error: ")
        assert files() == before
        return message

    return invoke


@pytest.fixture
def model(tmp_path):
    """Save a graph, given in ONNX's text syntax, as model.onnx."""

    def save(signature, body, metadata=None):
        header = '<ir_version: 10, opset_import: ["": 18]>'
        proto = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
        onnx.helper.set_model_props(proto, metadata or {})
        onnx.save(proto, tmp_path / "model.onnx")
        return "model.onnx"

    return save
