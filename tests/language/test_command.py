"""`anygpu chat`, through a pipe and in a terminal, and the example."""

import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.language import folders

GREETINGS = ["Hello", "Grüße", "こんにちは", "مرحبا", "नमस्ते 🌍"]


def command(folder, *options):
    return [sys.executable, "-m", "anygpu", "chat", folder, "--device", "vulkan", *options]


def test_each_line_of_a_pipe_gets_an_answer(llama):
    options = "--system", "Be brief.", "--max-tokens", "30", "--top-k", "5", "--seed", "1"
    given = {"input": "One\nTwo\n", "encoding": "utf-8"}
    printed = subprocess.check_output(command(folders.tiny("llama"), *options), **given)
    chat = llama.chat("Be brief.", max_tokens=30, top_k=5, seed=1)
    for question in ("One", "Two"):
        answer = "".join(chat.send(question))
        assert max(answer.split("\ufffd"), key=lambda x: len(x) * x.isprintable()) in printed
    assert all(x.isprintable() or x in "\n\t" for x in printed)


def test_the_example(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "chat.py"
    arguments = [sys.executable, example, folders.tiny("llama")]
    variables = os.environ | {"ANYGPU_DEVICE": "vulkan", "PYTHONUTF8": "1"}
    assert len(subprocess.check_output(arguments, input=b"Hi\n", env=variables)) > 20


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_ctrl_c_in_a_terminal_ends_only_the_answer(tmp_path):
    folder = shutil.copytree(folders.tiny("llama"), tmp_path / "endless")
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["eos_token_id"] = []
    (folder / "genai_config.json").write_text(json.dumps(config))
    ours, theirs = os.openpty()
    start = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    process = subprocess.Popen([sys.executable, "-c", start, *command(folder)], stdin=theirs)

    def read_until(is_enough):
        seen = b""
        while not is_enough(seen):
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)
        return seen

    try:
        read_until(lambda seen: seen.endswith(b"> "))
        for greeting in GREETINGS:
            os.write(ours, f"{greeting}\n".encode())
            read_until(lambda seen: seen.partition(b"\n")[2])
            os.write(ours, b"\x03")
            assert b"error" not in read_until(lambda seen: seen.endswith(b"\n> ")).lower()
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
