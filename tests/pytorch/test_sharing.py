"""PyTorch's tensors with sessions, and with the user's kernels."""

import gc

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import anygpu
from anygpu.runtime.stream import Stream
from anygpu.torch import from_torch, launch, to_torch
from tests.docs import ROOT, run_page

UPSCALER = ROOT / "examples" / "upscaler.onnx"

CUBE = """
StructuredBuffer<float> x;
RWStructuredBuffer<float> y;
uniform uint count;
uniform float factor;

[numthreads(64, 1, 1)]
void cube(uint3 id: SV_DispatchThreadID)
{
    if (id.x < count) y[id.x] = factor * x[id.x] * x[id.x] * x[id.x];
}
"""


def test_a_session_reads_and_writes_tensors_with_no_copy(transfers, monkeypatch):
    session = anygpu.Session(UPSCALER, anygpu.torch.device())
    image = torch.rand(1, 3, 8, 8)
    expected = session.run({"image": image.numpy() / 2})["upscaled"]
    x = image.to("anygpu")
    transfers.update(up=0, down=0)
    monkeypatch.setattr(Stream, "upload", None)
    outputs = session.run({"image": from_torch(x.div_(2))}, outputs={"upscaled": "tensor"})
    y = to_torch(outputs["upscaled"]) + 1
    assert transfers == {"up": 0, "down": 0}
    assert_close(y.cpu(), torch.from_numpy(expected) + 1)


def test_each_side_sees_the_others_later_writes():
    x = torch.arange(12.0, device="anygpu").view(3, 4)
    shared = from_torch(x[1:, 1::2])
    x += 1
    assert shared.numpy().tolist() == [[6, 8], [10, 12]]
    shared.write(np.zeros((2, 2), np.float32))
    to_torch(shared)[0, 0] = -1
    assert x[1:].tolist() == [[5, -1, 7, 0], [9, 0, 11, 0]]


def test_shared_memory_outlives_its_first_owner():
    shared = from_torch(torch.full((100,), 3.0, device="anygpu"))
    theirs = to_torch(anygpu.torch.device().tensor(np.full(100, 4, np.float32)))
    gc.collect()
    others = [torch.zeros(100, device="anygpu") for _ in range(8)]
    assert sum(others).sum().item() == 0
    assert (shared.numpy().sum(), theirs.sum().item()) == (300, 400)


def test_what_cannot_be_shared_is_named():
    with pytest.raises(anygpu.InputError, match="one on cpu"):
        from_torch(torch.ones(2))
    with pytest.raises(anygpu.InputError, match="is not on"):
        to_torch(anygpu.Device("cpu").tensor(np.ones(2, np.float32)))


class Cube(torch.autograd.Function):
    kernel = anygpu.Kernel(CUBE)

    @staticmethod
    def forward(saved, x):
        saved.save_for_backward(x)
        parameters = {"count": x.numel(), "factor": 0.5}
        size = {"outputs": [(x.shape, x.dtype)], "groups": [-(-x.numel() // 64)]}
        return launch(Cube.kernel, x, **size, parameters=parameters)[0]

    @staticmethod
    def backward(saved, grad):
        return grad * 1.5 * saved.saved_tensors[0] ** 2


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_kernel_trains_in_an_autograd_function(compiled):
    def function(x):
        return Cube.apply(x.t()[1:]) + 1

    x = torch.randn(9, 11, device="anygpu", requires_grad=True)
    y = (torch.compile(function, backend="anygpu") if compiled else function)(x)
    expected = x.t()[1:] ** 3 / 2 + 1
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))


def test_the_code_in_the_docs(monkeypatch):
    monkeypatch.chdir(ROOT)
    run_page("pytorch.md")
