"""What users expect of a device, around its operators."""

import concurrent.futures
import gc
import warnings

import pytest
import torch
from torch import nn

import anygpu
import anygpu.torch
from tests import tested
from tests.pytorch.parity import DEVICE, assert_as_on_cpu


def numbers(device, *shape):
    return torch.randn(shape).to(device)


def moves(device):
    x = torch.randn(2, 3, 4, 5)
    last = x.to(device, memory_format=torch.channels_last)
    assert last.is_contiguous(memory_format=torch.channels_last) and last.to(device) is last
    return [
        *(last, last.half(), x.to(device, torch.float64), x[:, ::2].mT.to(device)),
        *(
            x.to(device, non_blocking=True).to("cpu", non_blocking=True).to(device),
            x[:0].to(device),
        ),
        *(torch.tensor(3).expand(2, 2).to(device), x.type_as(last), x.to(torch.cfloat).to(device)),
    ]


def factories(device):
    x = torch.tensor([[1, 2], [3, 4]], device=device)
    with device:
        implied = torch.ones(2)
    return [
        *(x, implied, torch.zeros(2, device=device), torch.full((2,), True, device=device)),
        *(torch.arange(1, 9, 3, device=device), torch.linspace(0, 1, 5, device=device)),
        *(torch.eye(2, device=device), torch.ones_like(x), x.new_tensor([5]), x.new_zeros(0, 3)),
    ]


def writes_through_views(device):
    x = numbers(device, 4, 6)
    x[1:, ::2].t().mul_(2)
    x.diagonal().zero_()
    x[0] = 5
    x[2, 1:4] = torch.tensor([1.0, 2.0, 3.0])
    x.split(2)[1].add_(1)
    x[x < -1] = -1
    return x, x.view(torch.int32) + 1, x[1:3, 2].as_strided((2, 2), (6, 1), 1) + 0


def gradients_through_views(device):
    x = numbers(device, 4, 4).requires_grad_()
    y = x * 1
    y[1:3].t().mul_(3)
    (y * y).sum().backward()
    return x.grad


def reads_of_views(device):
    x = numbers(device, 4, 4, 4)
    return nn.functional.layer_norm(x.permute(2, 0, 1), (4,)), x[::2], x[::2] + 1


def changed_metadata(device):
    x, grown, other = numbers(device, 2, 3), torch.zeros(2, device=device), numbers(device, 5)
    x.t_().unsqueeze_(0)
    view = grown[:]
    grown.resize_(300).fill_(1)
    alias = torch.empty(0, device=device).set_(other)
    other += 1
    return x + 1, x.stride(), view, grown, alias, torch.add(x, x, out=x.new_empty(0))


def promotions(device):
    x, whole = numbers(device, 2), torch.tensor([-1, 4], device=device)
    flags = torch.tensor([True, False], device=device)
    return [
        *(x * flags, whole / 3, whole // 3, whole + 0.5, flags + flags, flags + 1),
        *(x.half() * torch.tensor(2.0, dtype=torch.float64), x.half() + x.bfloat16()),
        *(
            whole.to(torch.uint8) + whole.to(torch.int8),
            flags.sum(),
            (whole + 1).sqrt(),
            whole > 0.5,
        ),
    ]


def inference_mode(device):
    model, x = nn.Linear(3, 2).to(device), numbers(device, 3, 3)
    with torch.inference_mode():
        return model(x.t()).relu_()[0], nn.Linear(3, 2).to(device)(x)


def second_derivative(device):
    x = numbers(device, 3).requires_grad_()
    (first,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first.sum(), x)


def function_transforms(device):
    return torch.vmap(torch.func.grad(lambda x: x.sin().sum()))(numbers(device, 2, 3))


@pytest.mark.parametrize(
    "function",
    [
        *(moves, factories, writes_through_views, gradients_through_views, reads_of_views),
        *(changed_metadata, promotions, inference_mode, second_derivative, function_transforms),
    ],
)
def test_equals_the_cpu(function):
    assert_as_on_cpu(function)


def test_an_in_place_operator_reads_its_overlapping_operand_as_it_was():
    host = torch.arange(1024.0).view(32, 32)
    x, y = host.to(DEVICE), host.to(DEVICE).flatten()
    x.add_(x.t())
    y[1:] = y[:-1]
    assert torch.equal(x.cpu(), host + host.t())
    assert torch.equal(y[1:].cpu(), host.flatten()[:-1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x[:1].expand(3).add_(x), "single memory location"),
        (lambda x: x.long().add_(x), "can't be cast"),
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: x + x[:2], "must match"),
        (lambda x: x.numpy(), r"Tensor\.cpu\(\)"),
        (lambda x: x.to("anygpu:1"), "no device anygpu:1"),
        (lambda x: torch.zeros(2, device="anygpu:1"), "no device anygpu:1"),
        (lambda x: torch.anygpu.set_device(1), "no device anygpu:1"),
        (lambda x: torch.anygpu.synchronize("cpu"), "but got cpu"),
        (lambda x: anygpu.torch.use("cpu"), "tensors are on"),
    ],
)
def test_misuse_raises(misuse, message):
    with pytest.raises((RuntimeError, TypeError, anygpu.Error), match=message):
        misuse(torch.ones(3).to(DEVICE))


def test_values_reach_python():
    x = torch.tensor([1.5, 2.0]).to(DEVICE)
    assert (x.tolist(), x[0].item(), f"{x[1]:.1f}", bool(x[0])) == ([1.5, 2.0], 1.5, "2.0", True)
    assert repr(x) == "tensor([1.5000, 2.0000], device='anygpu:0')"
    assert x.is_anygpu and torch.ones(1).anygpu().device == DEVICE


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    model(torch.tensor([1])).sum().backward()
    for device in (DEVICE, torch.device("cpu")):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device == weight.grad.device == device


def test_an_error_in_a_backward_pass_reaches_the_caller():
    x = torch.ones(2).to(DEVICE).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()


@pytest.mark.parametrize(
    "wait",
    [
        torch.anygpu.synchronize,
        torch.accelerator.synchronize,
        lambda: torch.accelerator.current_stream().synchronize(),
        lambda: torch.anygpu.Stream().record_event().synchronize(),
        lambda: torch.ones(1).to(DEVICE).item(),
    ],
)
def test_an_index_out_of_range_raises_at_the_next_wait(wait):
    x = torch.arange(3.0).to(DEVICE)
    good, bad = (torch.tensor([index]).to(DEVICE) for index in (2, 3))
    x[bad]
    with pytest.raises(anygpu.Error, match=r"(?i)index"):
        wait()
    assert x[good].item() == 2


def test_a_fallback_warns_once_and_is_counted():
    x = torch.randn(4, 4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [torch.linalg.svdvals(x.to(DEVICE)) for _ in range(3)]
    assert [each.category for each in caught] == [anygpu.FallbackWarning]
    assert "aten::_linalg_svd" in str(caught[0].message)
    assert anygpu.torch.fallbacks(reset=True) == {"aten::_linalg_svd": 3}
    assert not anygpu.torch.fallbacks() and results[0].device == DEVICE
    torch.testing.assert_close(results[0].cpu(), torch.linalg.svdvals(x))


def test_a_fallback_can_be_forbidden():
    anygpu.torch.allow_fallback(False)
    try:
        with pytest.raises(anygpu.UnsupportedError, match="_linalg_svd"):
            torch.linalg.svdvals(torch.ones(4, 4).to(DEVICE))
    finally:
        anygpu.torch.allow_fallback(True)


@pytest.mark.parametrize("figures", [torch.anygpu, torch.accelerator])
def test_memory_figures_follow_the_tensors(figures):
    gc.collect()
    figures.empty_cache()
    figures.reset_peak_memory_stats()
    before, size = figures.memory_allocated(), 2**22
    view = torch.empty(size, dtype=torch.uint8, device=DEVICE)[5:]
    assert figures.memory_allocated() == before + size
    del view
    assert figures.memory_allocated() == before
    assert figures.memory_reserved() == figures.max_memory_allocated() == before + size
    figures.empty_cache()
    assert figures.memory_reserved() == before and figures.max_memory_reserved() == before + size


def test_free_memory_falls_and_returns():
    torch.anygpu.empty_cache()
    before, total = torch.accelerator.get_memory_info()
    assert total == torch.anygpu.get_device_properties(0).total_memory
    x = torch.empty(2**28, dtype=torch.uint8, device=DEVICE)
    assert torch.anygpu.mem_get_info()[0] <= before - x.numel()
    del x
    torch.anygpu.empty_cache()
    assert torch.anygpu.mem_get_info()[0] >= before


def test_it_is_the_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True).type == "anygpu"
    assert torch.accelerator.device_count() == 1
    assert torch.anygpu.get_device_name() == anygpu.Device(tested.name()).info.name
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]


def test_code_for_several_streams_runs_in_order():
    side, main = torch.anygpu.Stream(), torch.anygpu.current_stream()
    start, end = (torch.anygpu.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.anygpu.stream(side), side:
        x = torch.ones(2).pin_memory().to(DEVICE, non_blocking=True) + 1
    main.wait_stream(side)
    main.wait_event(side.record_event())
    x.record_stream(main)
    end.record()
    assert end.query() and start.elapsed_time(end) > 0 and x.tolist() == [2, 2]
    with pytest.raises(anygpu.InputError, match="enable_timing"):
        start.elapsed_time(main.record_event())


def test_threads_share_the_device():
    def work(seed):
        x = torch.full((64,), float(seed)).to(DEVICE).requires_grad_()
        for _ in range(20):
            (x * x).sum().backward()
            assert (x + 1).tolist() == [seed + 1] * 64
        return x.grad.tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[40 * seed] * 64 for seed in range(8)]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_and_forks(workers):
    data, total = torch.arange(8.0), torch.zeros(4).to(DEVICE)
    for batch in torch.utils.data.DataLoader(data, 4, pin_memory=True, num_workers=workers):
        total += batch.to(DEVICE, non_blocking=True)
    assert total.tolist() == [4, 6, 8, 10]


def test_lazy_modules_move_before_their_first_call():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).to(DEVICE).double().float()
    x = numbers(DEVICE, 4, 5)
    y = model(x)
    assert model[0].weight.device == model[1].running_mean.device == DEVICE
    torch.testing.assert_close(y.cpu(), model.cpu()(x.cpu()))


def test_operators_ignore_a_shape_that_a_subclass_claims():
    class Packed(torch.Tensor):
        shape = property(lambda _: torch.Size([64, 64]))

    def run(device):
        x = torch.randn(4, 6).as_subclass(Packed).to(device)
        y = x.clone().mul_(2)
        results = (
            x + 1,
            x.view(-1),
            x[1:],
            y,
            nn.functional.linear(x, y),
            x.roll(1),
            x.renorm(2, 0, 1),
        )
        return [each.as_subclass(torch.Tensor) for each in results]

    assert_as_on_cpu(run)


def test_the_margin_loss_of_one_sample_is_a_number():
    loss, labels = nn.MultiLabelMarginLoss(reduction="none"), torch.tensor([3, 0, -1, 1])
    assert_as_on_cpu(lambda device: loss(numbers(device, 4), labels.to(device)))


@pytest.mark.parametrize("antialias", [False, True])
def test_resized_bytes_saturate_after_each_axis(antialias):
    """The CPU's weights are fixed-point, so each of the two axes may round the other way."""
    x = torch.randint(256, (1, 3, 40, 50), generator=torch.Generator().manual_seed(0)).byte()
    found, expected = (
        nn.functional.interpolate(x.to(device), (32, 60), mode="bicubic", antialias=antialias).cpu()
        for device in (DEVICE, "cpu")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=2)
    assert (found != expected).float().mean() < 0.02
    assert not anygpu.torch.fallbacks()
