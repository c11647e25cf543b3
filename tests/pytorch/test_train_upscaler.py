"""The example that trains the shipped upscaler."""

import runpy
import sys

import torch

import anygpu
import anygpu.torch


def test_it_trains_on_the_device_and_exports_what_a_session_runs(
    pytestconfig, tmp_path, monkeypatch, capsys
):
    example = runpy.run_path(pytestconfig.rootpath / "examples" / "train_upscaler.py")
    output = tmp_path / "upscaler.onnx"
    monkeypatch.setattr(sys, "argv", ["train_upscaler.py", "--steps", "3", "--output", str(output)])
    example["main"]()
    assert "Training on anygpu" in capsys.readouterr().out
    assert not anygpu.torch.fallbacks()

    image = torch.rand(1, 3, 9, 12)
    session = anygpu.Session(output, device="vulkan", fallback=False)
    upscaled = torch.from_numpy(session.run({"image": image.numpy()})["upscaled"])
    with torch.no_grad():
        torch.manual_seed(0)
        untrained = example["Upscaler"]()(image)
    trained = example["train"](3, 0, "cpu")(image)
    torch.testing.assert_close(upscaled, trained, atol=1e-4, rtol=0)
    assert (trained - untrained).abs().max() > 1e-2
