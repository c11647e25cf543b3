"""Programs that were written for torch-directml, under `anygpu exec`."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

import anygpu
from anygpu.cli import torch_directml
from anygpu.ort import adapters
from anygpu.torch.runtime import context
from tests.pytorch import programs

EXEC = ("-m", "anygpu", "exec")


def test_a_program_runs_unchanged_without_onnx_runtime(tmp_path):
    source = """
        import io, sys
        sys.modules["onnxruntime"] = None
        import torch, torch_directml

        assert torch_directml.is_available() and torch_directml.device_count() == 1
        assert torch_directml.device_name(0) and not torch_directml.device_name(1)
        torch_directml.disable_tiled_resources(True)
        dml = torch_directml.device(torch_directml.default_device())
        assert dml == torch_directml.device() == torch.device("privateuseone:0")
        assert torch_directml.has_float64_support(dml.index)

        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
        expected = torch.autograd.grad(model(x).sum(), model.weight)[0]
        model, x = model.to(dml), x.to("privateuseone:0")
        model(x).sum().backward()
        assert x.device.type == "privateuseone" and model.weight.grad.device == dml
        torch.testing.assert_close(model.weight.grad.cpu(), expected)
        with torch.autocast("privateuseone"):
            assert model(x).dtype == torch.float16
        held = torch.empty(2**18, device=dml)
        assert 1 <= sum(torch_directml.gpu_memory(dml.index)) < 2
        torch.save(x, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue())).device == dml

        import anygpu.torch
        assert not anygpu.torch.fallbacks()
        torch.linalg.qr(x), torch.linalg.qr(x)
    """
    options = (*EXEC, "--report", "--device", "vulkan")
    _, errors = programs.run(source, tmp_path, before=options, ANYGPU_DEVICE=None)
    assert "anygpu ran PyTorch on vulkan:0" in errors and "2 fallbacks" in errors
    assert "aten::linalg_qr (2)" in errors and "no session" not in errors


def test_a_program_written_for_anygpu_keeps_the_name(tmp_path):
    source = """
        import torch, anygpu.torch, torch_directml
        assert torch.ones(2).to("anygpu").device == torch_directml.device()
    """
    _, errors = programs.run(source, tmp_path, before=(*EXEC, "--report"))
    assert "0 fallbacks" in errors


def test_only_the_command_provides_it(tmp_path):
    assert importlib.util.find_spec("torch_directml") is None
    source = """
        import subprocess, sys, anygpu.ort
        anygpu.ort.intercept()
        check = "import importlib.util; assert not importlib.util.find_spec('torch_directml')"
        exec(check)
        subprocess.run([sys.executable, "-c", check], check=True)
    """
    programs.run(source, tmp_path)


@pytest.fixture
def two_gpus(monkeypatch):
    """DirectML lists them in the reverse of Vulkan's order. No device is open yet."""
    listed = [
        adapters.AdapterChoice("Integrated", "vulkan:1", is_software=False),
        adapters.AdapterChoice("Discrete", "vulkan:0", is_software=False),
        adapters.AdapterChoice("Basic Render Driver", None, is_software=True),
    ]
    names = {each.device: each.name for each in listed}
    state = SimpleNamespace(id="vulkan:0", is_open=False)
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setattr(adapters, "in_directml_order", listed.copy)
    monkeypatch.setattr(context, "info", lambda: SimpleNamespace(id=state.id, name=names[state.id]))
    monkeypatch.setattr(context, "use", lambda name: setattr(state, "id", name))
    monkeypatch.setattr(context, "current", lambda: setattr(state, "is_open", True))
    monkeypatch.setattr(context, "is_open", lambda: state.is_open)
    torch_directml._adapters.cache_clear()
    return state


def test_adapters_have_directmls_numbers_and_a_process_has_one(two_gpus):
    assert torch_directml.device_count() == 2 and torch_directml.default_device() == 1
    assert torch_directml.device_name(0) == "Integrated"
    with pytest.raises(anygpu.DeviceError, match="device_id 3 is out of range"):
        torch_directml.device(3)
    assert torch_directml.device(0) == torch_directml.device() == torch.device("anygpu", 0)
    assert two_gpus.id == "vulkan:1" and torch_directml.default_device() == 0
    with pytest.raises(anygpu.DeviceError, match=r"adapter 1 \(Discrete\).*one device"):
        torch_directml.device(1)


def test_the_users_choice_goes_before_the_programs(two_gpus, monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", "vulkan:0")
    assert torch_directml.device_count() == 1
    assert torch_directml.device(0) == torch_directml.device(1)
    assert two_gpus.id == "vulkan:0"


def test_the_fused_layers_are_those_of_transformers():
    from transformers.models.llama import modeling_llama as llama

    from tests.pytorch import tiny

    model, x = tiny.llama().model.to("anygpu"), torch.randn(1, 5, 64).to("anygpu")
    mlp, norm, attention = model.layers[0].mlp, model.norm, model.layers[0].self_attn
    weights = (each.weight for each in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    torch.testing.assert_close(torch_directml.mlp_llama(x, *weights), mlp(x))
    torch.testing.assert_close(torch_directml.rmsnorm(x, norm.weight, 1e-6), norm(x))

    heads = x.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
    cos, sin = model.rotary_emb(x, torch.arange(9, device="anygpu")[None])
    torch.testing.assert_close(
        torch_directml.apply_rotary_position_emb(heads, -heads, cos, sin, 3, 5, 32),
        llama.apply_rotary_pos_emb(heads, -heads, cos[:, 3:8], sin[:, 3:8]),
    )

    whole, keys, values = torch_directml.multi_head_attention(x, x, x, 64, 2, None, None)
    last, past = x[:, 4:], (keys[:, :, :4], values[:, :, :4])
    found = torch_directml.multi_head_attention(last, last, last, 64, 2, *past)
    torch.testing.assert_close(found, (whole[:, 4:], keys, values))
