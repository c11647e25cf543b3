"""Unmodified programs of onnxruntime-genai."""

import json
import shutil

import pytest

from anygpu.ort.standin import genai as standin
from tests.language import folders
from tests.ort.launching import EXEC, python, reported

PROMPT, COUNT = [5, 17, 33, 8, 21], 8
GENERATE = f"""
for _ in range(2):  # the second may get the first's memory
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, max_length=64)
    generator = genai.Generator(model, parameters)
    generator.append_tokens([9, 9, 9])
    generator.rewind_to(0)
    generator.append_tokens({PROMPT})
    while not generator.is_done() and len(generator.get_sequence(0)) < {len(PROMPT) + COUNT}:
        generator.generate_next_token()
    print(generator.get_sequence(0)[{len(PROMPT)}:].tolist())
    del generator
"""
PLAIN = f"import sys, onnxruntime_genai as genai\nmodel = genai.Model(sys.argv[1])\n{GENERATE}"
REGISTERING = f"""
import sys, numpy, anygpu.ort, onnxruntime_genai as genai
from anygpu.ort.provider.caches import SharedCaches
from anygpu.ort.tally import TALLY

anygpu.ort.register()  # with the other ONNX Runtime of this process
genai.register_execution_provider_library("AnyGpuExecutionProvider", anygpu.ort.library_path())
config = genai.Config(sys.argv[1])
config.clear_providers()
config.append_provider("AnyGpuExecutionProvider")
model, given, pasts = genai.Model(config), [], SharedCaches._pasts
SharedCaches._pasts = lambda *x: given.append(pasts(*x)) or given[-1]
{GENERATE}
assert TALLY.dispatches and not TALLY.declined and len(given) > {COUNT}
assert not any(x.size for each in given for x in each.values() if isinstance(x, numpy.ndarray))
"""


def check(result, folder):
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [str(folders.greedy(folder, PROMPT, COUNT))] * 2


@pytest.mark.parametrize("name", ["qwen3", pytest.param("smollm2", marks=pytest.mark.models)])
def test_a_program_that_registers_the_library(name, tmp_path):
    folder = folders.smollm2() if name == "smollm2" else folders.tiny(name)
    check(python("-c", REGISTERING, folder, cwd=tmp_path), folder)


@pytest.mark.parametrize("for_directml", [True, False])
def test_a_program_under_exec(for_directml, tmp_path):
    folder = shutil.copytree(plain := folders.tiny("qwen3"), tmp_path / "model")
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = [{"dml": {}}] * for_directml
    (folder / "genai_config.json").write_text(json.dumps(config))
    (tmp_path / "program.py").write_text(PLAIN)
    options = ["--report", *["--all"] * (not for_directml)]
    check(result := python(*EXEC, *options, "program.py", folder, cwd=tmp_path), plain)
    assert reported(result)[1] > COUNT


def test_a_folder_that_was_built_for_directml(tmp_path):
    (tmp_path / "program.py").write_text(PLAIN)
    folder = folders.tiny("qwen3", "fp16", "dml")
    check(
        result := python(*EXEC, "--report", "program.py", folder, cwd=tmp_path),
        folders.tiny("qwen3"),
    )
    assert reported(result)[1] > COUNT


def test_a_pipeline_that_asks_for_directml_is_served(tmp_path):
    decoder = {"pipeline": [], "session_options": {"provider_options": [{"dml": {}}]}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
    assert standin._in_folder(str(tmp_path)) == {"dml": {}}


@pytest.mark.parametrize("name", ["cuda", "CUDAExecutionProvider"])
def test_experts_in_cudas_layout_are_left_to_cuda(name, tmp_path):
    decoder = {"filename": "model.onnx", "session_options": {"provider_options": [{name: {}}]}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
    for operator, is_served in ((b"MatMul", True), (b"QMoE", False)):
        (tmp_path / "model.onnx").write_bytes(operator)
        assert ("cuda" in standin._in_folder(str(tmp_path))) == is_served
