"""What worked on the CPU still does after the import, and what it adds to PyTorch's own names."""

import json
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anygpu.torch
from tests.pytorch import programs

DEVICE = "anygpu"


def padded(x):
    return torch.cat([x, torch.zeros(2), torch.arange(2.0), torch.ones_like(x)])


def test_factories_are_still_known_to_pytorchs_own_tools():
    x, expected = torch.ones(1), padded(torch.ones(1))
    if hasattr(torch.jit, "script"):
        with warnings.catch_warnings(action="ignore"):
            assert_close(torch.jit.script(padded)(x), expected)
    assert_close(torch.compile(padded, backend="aot_eager", fullgraph=True)(x), expected)
    assert_close(torch.fx.symbolic_trace(padded)(x), expected)
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    with torch.device("meta"):
        assert torch.zeros(1).is_meta


def test_pinned_memory():
    assert not torch.empty(3).is_pinned() and torch.empty(3).pin_memory().is_pinned()
    for x in (torch.ones(3, pin_memory=True), torch.tensor([1.0] * 3, pin_memory=True)):
        assert x.is_pinned() and x.to(DEVICE, non_blocking=True).tolist() == [1] * 3


def test_events_and_streams():
    start, end = torch.Event(DEVICE, enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    with torch.Stream(DEVICE) as stream:
        x = torch.ones(3, device=DEVICE) * 2
    end.record(stream)
    assert isinstance(start, torch.Event) and start.elapsed_time(end) > 0 and x.sum() == 6


def test_data_parallel_runs_its_module_where_that_is():
    model, x = nn.DataParallel(nn.Linear(2, 2)), torch.ones(3, 2)
    expected = model(x)
    assert expected.is_cpu
    assert_close(model.to(DEVICE)(x).cpu(), expected)


def test_a_subclass_of_parameter_stays_one():
    class Tagged(nn.Parameter):
        pass

    layer = nn.Linear(2, 2)
    layer.weight = weight = Tagged(layer.weight.data)
    assert layer.to(DEVICE).weight is weight and weight.device.type == DEVICE


def test_running_out_of_memory_is_pytorchs_error_too():
    with pytest.raises(torch.OutOfMemoryError) as raised:
        torch.empty(2**42, device=DEVICE)
    assert isinstance(raised.value, anygpu.OutOfMemoryError)


def test_compile_needs_no_backend_named():
    compiled = torch.compile(lambda x: x * 2 + 1)
    assert compiled(torch.ones(3, device=DEVICE)).tolist() == [3] * 3


@pytest.mark.filterwarnings("ignore:.*nested tensor")
@pytest.mark.parametrize("lengths", [None, [3, 5]])
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_an_encoder_in_eval_gives_the_cpus_result(lengths, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    encoder, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval(), torch.randn(2, 5, 8)
    padding = lengths and torch.arange(5) >= torch.tensor(lengths)[:, None]
    expected = encoder(x, src_key_padding_mask=padding), layer.eval().self_attn(x, x, x, padding)
    x, padding = x.to(DEVICE), lengths and padding.to(DEVICE)
    encoder, attention = encoder.to(DEVICE), layer.self_attn.to(DEVICE)
    found = encoder(x, src_key_padding_mask=padding), attention(x, x, x, padding)
    assert_close(found, expected, check_device=False)
    assert type(found[0]) is torch.Tensor and not anygpu.torch.fallbacks()


def test_the_profiler_shows_the_devices_time(tmp_path):
    x = torch.ones(64, 64, device=DEVICE)
    with torch.profiler.profile() as profile:
        (x @ x).relu()
    times = {event.key: event.device_time_total for event in profile.key_averages()}
    assert times["aten::matmul"] == times["aten::mm"] > 0 and times["aten::relu"] > 0
    assert "Self ANYGPU time total" in profile.key_averages().table("self_device_time_total")
    profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
    events = json.loads(path.read_text())["traceEvents"]
    assert sum(x["dur"] for x in events if x.get("cat") == "kernel") == pytest.approx(
        times["aten::mm"] + times["aten::relu"], abs=0.6
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("pass", None),
        ("del torch._C._construct_storage_from_data_pointer", "_construct_storage"),
        ("vars(torch._C._dynamo.guards)['_reinterpret_tensor'] = lambda x, *_: x", "PyTorch 9"),
    ],
)
def test_an_untested_release_is_checked_without_a_gpu(change, cause, tmp_path):
    source = f"""
        import anygpu, torch, torch._dynamo
        torch.__version__ = "9.0.0"
        {change}
        try:
            import anygpu.torch
            assert not torch.anygpu.is_initialized()
        except anygpu.UnsupportedError as error:
            print(error)
    """
    printed, _ = programs.run(source, tmp_path)
    assert cause in printed if cause else not printed
