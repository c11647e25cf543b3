"""What depends on how the process starts and ends."""

import os

import pytest

from tests.pytorch import programs

TRAIN = """
import copy, torch, anygpu.torch

def gradients(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()).to(device)
    x = torch.randn(5, 4).to(device)
    x[1::2].mul_(2)
    copy.deepcopy(model)(x)
    model(x).square().sum().backward()
    return [p.grad.cpu() for p in model.parameters()]

torch.testing.assert_close(gradients("anygpu"), gradients("cpu"))
"""
RECURRENT = """
def through_time(device, kind, dtype):
    torch.manual_seed(0)
    layer, cell = (getattr(torch.nn, kind + x)(3, 3).to(device, dtype) for x in ("", "Cell"))
    x = torch.randn(4, 2, 3, dtype=dtype).to(device).requires_grad_()
    (y := cell(layer(x)[0][-1])[0]).sum().backward()
    return [z.cpu() for z in (y, x.grad, layer.weight_hh_l0.grad)]

for case in (("LSTM", dtype), ("GRU", dtype)):
    torch.testing.assert_close(through_time("anygpu", *case), through_time("cpu", *case))
"""


def test_with_no_driver_the_cpu_does_it_all_and_warns_once(tmp_path):
    source = f"""{TRAIN}
assert not torch.anygpu.is_available() and not torch.accelerator.is_available()
assert anygpu.torch.fallbacks()["aten::addmm"] == 2

def draw():
    torch.anygpu.manual_seed(1)
    return torch.randn(4, device="anygpu").tolist(), torch.rand(4, device="anygpu").tolist()

assert draw() == draw()
torch.anygpu.synchronize(), torch.anygpu.empty_cache()
dtype = torch.float32
{RECURRENT}"""
    missing = str(tmp_path / "missing.json")
    _, errors = programs.run(source, tmp_path, ANYGPU_DEVICE=None, VK_DRIVER_FILES=missing)
    assert errors.count("Warning: ") == 1 and "running on the CPU" in errors


def test_a_gpu_without_float64_leaves_it_to_the_cpu(tmp_path):
    source = f"""import torch, anygpu.torch
dtype = torch.float64

def results(device):
    torch.manual_seed(0)
    x = torch.rand(4, 4, dtype=dtype).to(device)
    x[:, 0], x[:, 1] = x[:, 2], torch.ones(4)
    return [
        (torch.polar(x, x) * torch.fft.fft(x)).conj().resolve_conj(),
        torch.linalg.solve_triangular(x, x, upper=True),
        torch.logspace(2, 4, 4, 3.0, dtype=dtype, device=device),
    ]

ours = [x.cpu() for x in results("anygpu")]
torch.testing.assert_close(ours, results("cpu"), rtol=1e-12, atol=1e-12)
assert {{*torch.empty(99, dtype=dtype, device="anygpu").bernoulli_(0.5).tolist()}} == {{0, 1}}
assert "anygpu::dft" in anygpu.torch.fallbacks()
{RECURRENT}"""
    _, errors = programs.run(source, tmp_path, ANYGPU_WITHOUT="float64")
    assert "runs on the CPU" in errors and "the device has no float64" in errors


def test_a_masked_device_trains_refuses_fallbacks_and_exits_with_work_pending(tmp_path):
    source = f"""{TRAIN}
x = torch.ones(5, 4).to("anygpu").requires_grad_()
try:
    torch.linalg.qr(x)
except anygpu.UnsupportedError as error:
    print(error)
for _ in range(200):
    x.square().sum().backward()
"""
    without = "device-addresses,mapped-device-memory"
    output, errors = programs.run(
        source, tmp_path, ANYGPU_WITHOUT=without, ANYGPU_TORCH_FALLBACK="0"
    )
    assert "cannot run on the GPU" in output and not errors


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_has_the_device_only_if_its_parent_had_not(tmp_path):
    source = """
        import os, torch, anygpu.torch

        def in_child(work):
            if not os.fork():
                try:
                    print(work(), flush=True)
                except anygpu.DeviceError as error:
                    print("spawn" in str(error), flush=True)
                os._exit(0)
            os.wait()

        in_child(lambda: (torch.ones(1).to("anygpu") + 1).item())
        assert torch.anygpu.is_available()
        in_child(lambda: torch.ones(1).to("anygpu"))
        x = torch.ones(1).to("anygpu") + 1
        in_child(lambda: (x + 1).shape)
        in_child(lambda: x.add_(1).shape)
        print((x + 1).item())
    """
    assert programs.run(source, tmp_path)[0].split() == ["2.0", "True", "True", "True", "3.0"]


def test_code_for_the_cpu_works_as_before_and_opens_no_device(tmp_path):
    source = """
        import torch, transformers, anygpu.torch
        from anygpu.torch.runtime import context

        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
        model, tokens = transformers.GPT2LMHeadModel(config), torch.tensor([[1, 2, 3]])
        model(tokens, labels=tokens).loss.backward()
        torch.optim.AdamW(model.parameters()).step()
        assert model.generate(tokens, max_new_tokens=2, do_sample=True).shape == (1, 5)

        linear, x = torch.nn.Linear(3, 2).eval(), torch.randn(4, 3)
        for backend in ("eager", "aot_eager"):
            y = torch.compile(lambda x: linear(x).sin(), backend=backend, fullgraph=True)(x)
            y.sum().backward()
            assert torch.equal(y, linear(x).sin())
        if hasattr(torch.jit, "script"):
            assert torch.equal(torch.jit.script(linear)(x), linear(x))
        assert torch.onnx.export(linear, (x,), verbose=False).model_proto.graph.node
        batches = torch.utils.data.DataLoader(x, 4, shuffle=True, pin_memory=True)
        assert sorted(next(iter(batches)).tolist()) == sorted(x.pin_memory().tolist())
        assert torch.anygpu.get_device_properties().name
        assert not context.is_open()
    """
    programs.run(source, tmp_path)
