"""`anygpu run` on .npy and .npz files, and what it reports."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import anygpu

A, B = np.float32([5, 7, 9]), np.float32([1, 2, 3])


@pytest.fixture
def subtract(cli, model):
    np.save("a.npy", A)
    np.save("b.npy", B)
    return model("(float[3] a, float[3] b) => (float[3] y)", "y = Sub(a, b)")


@pytest.mark.parametrize(
    "inputs",
    [
        "a.npy b.npy",
        "b=b.npy a=a.npy",
        "b.npy a=a.npy",
        "both.npz",
        "b.npy only_a.npz",
        "a=both.npz b=both.npz",
        "a=unnamed.npz b.npy",
        "seed=1.npy b.npy",
        "big_endian.npy b.npy",
    ],
)
def test_ways_to_give_inputs(run, subtract, inputs):
    np.savez("both.npz", b=B, a=A)
    np.savez_compressed("only_a.npz", a=A)
    np.savez("unnamed.npz", A)
    np.save("seed=1.npy", A)
    np.save("big_endian.npy", A.astype(">f4"))
    run(subtract, *inputs.split(), "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), A - B)


def test_several_outputs_keep_their_names_and_order(run, model):
    np.save("x.npy", A)
    path = model(
        '(float[3] x) => (float[3] file, float[3] "[/bold]")',
        'file = Neg(x) "[/bold]" = Add(x, x)',
    )
    result = run(path, "x.npy", "-o", "y.npz")
    assert "[/bold]" in result.out
    with np.load("y.npz") as saved:
        assert saved.files == ["file", "[/bold]"]
        np.testing.assert_array_equal(saved["file"], -A)


def test_says_which_device_and_how_fast(run, subtract):
    result = run(subtract, "a.npy", "b.npy", "-o", "y.npy")
    assert re.search(r"Device +vulkan:\d+, \w", result.out)
    assert re.search(r"[\d.]+ m?s a warm run .* with compilation [\d.]+ m?s", result.out)
    assert result.err == ""


def test_runs_on_the_cpu(cli, subtract):
    result = cli("run", subtract, "a.npy", "b.npy", "-o", "y.npy", "--device", "cpu")
    assert "Device  cpu\n" in result.out
    np.testing.assert_array_equal(np.load("y.npy"), A - B)


def test_options_reach_the_session(run, subtract, monkeypatch):
    options, session = {}, anygpu.Session

    def spy(model, *given, images):
        options.update(zip(("device", "precision", "fallback", "metacommands"), given, strict=True))
        return session(model, *given, images=images)

    monkeypatch.setattr(anygpu, "Session", spy)
    run(subtract, "a.npy", "b.npy", "-o", "y.npy", "--precision", "fp16", "--no-metacommands")
    assert options == {
        "device": "vulkan",
        "precision": "fp16",
        "fallback": False,
        "metacommands": False,
    }


@pytest.mark.filterwarnings("always")
def test_a_warning_is_one_plain_line(run, subtract, monkeypatch):
    real = anygpu.Session.run

    def warn_and_run(session, feeds, outputs):
        warnings.warn("node [red]\x1b[2J\n  is slow", stacklevel=1)
        return real(session, feeds, outputs=outputs)

    monkeypatch.setattr(anygpu.Session, "run", warn_and_run)
    result = run(subtract, "a.npy", "b.npy", "-o", "y.npy")
    assert result.err == "warning: node [red]\\x1b[2J is slow\n"


def test_replaces_an_earlier_output_and_leaves_nothing_else(run, subtract):
    Path("y.npy").write_text("earlier")
    before = set(Path().iterdir())
    run(subtract, "a.npy", "b.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), A - B)
    assert set(Path().iterdir()) == before
