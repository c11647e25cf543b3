"""Saving, loading and copying tensors of the device, and their bare storages."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn

import anygpu
from tests.pytorch.parity import DEVICE

CPU = torch.device("cpu")


def tensors(device):
    x = torch.arange(12.0).view(3, 4).to(device)
    others = torch.tensor([True]), torch.ones(0), torch.ones(2).bfloat16(), torch.tensor(1j)
    return [
        x,
        x[1:, ::2].t(),
        nn.Parameter(torch.ones(2).to(device)),
        *(y.to(device) for y in others),
    ]


def check_copy(copied, device, *, shares=True):
    assert {x.device for x in copied} == {device} and isinstance(copied[2], nn.Parameter)
    torch.testing.assert_close(copied, tensors(CPU), check_device=False, check_stride=True)
    copied[0].add_(100)
    assert copied[1][0, 0].item() == (104 if shares else 4)


@pytest.mark.parametrize(("zipped", "weights_only"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize(
    ("saved", "location", "loaded"),
    [
        (DEVICE, None, DEVICE),
        (DEVICE, "cpu", CPU),
        (DEVICE, {"anygpu:0": "cpu"}, CPU),
        (CPU, "anygpu", DEVICE),
        (CPU, DEVICE, DEVICE),
        (CPU, "privateuseone:1", DEVICE),
    ],
    ids=str,
)
def test_save_and_load(tmp_path, zipped, weights_only, saved, location, loaded):
    torch.save(tensors(saved), path := tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    check_copy(torch.load(path, location, weights_only=weights_only), loaded)


def test_a_mapped_file_loads(tmp_path):
    torch.save(tensors(DEVICE), path := tmp_path / "x.pt")
    check_copy(torch.load(path, mmap=True), DEVICE)


def test_deepcopy_and_pickle_leave_the_original_alone():
    original = tensors(DEVICE)
    check_copy(copy.deepcopy(original), DEVICE)
    check_copy(pickle.loads(pickle.dumps(original)), DEVICE, shares=False)  # as on the CPU
    check_copy(original, DEVICE)


def test_a_model_goes_through_state_dicts_and_safetensors(tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
        model[2].weight = model[0].weight
        return model

    model, on_cpu, assigned, loaded = make().to(DEVICE), make(), make(), make().to(DEVICE)
    on_cpu.load_state_dict(model.state_dict())
    assigned.load_state_dict(model.state_dict(), assign=True)
    safetensors.torch.save_model(model, path := tmp_path / "x.safetensors")
    safetensors.torch.load_model(loaded, path)
    copied = copy.deepcopy(model)
    assert copied[0].weight is copied[2].weight and assigned[0].weight.device == DEVICE
    for other in (on_cpu, assigned, loaded, copied):
        torch.testing.assert_close(other.state_dict(), model.state_dict(), check_device=False)


def test_a_bare_storage_works():
    storage = torch.UntypedStorage([1, 2, 3, 4], device="anygpu")
    other = torch.UntypedStorage(4, device=DEVICE).fill_(7)
    assert storage.device == other.device == storage.new().device == DEVICE
    assert other.tolist() == [7] * 4 and len(storage.new()) == 0
    other.copy_(storage).byteswap(torch.int16)
    other[0] = 9
    assert list(other) == other.to(device="cpu", non_blocking=True).tolist() == [9, 1, 4, 3]
    assert storage.cpu().to(device=DEVICE).tolist() == storage.clone().tolist() == [1, 2, 3, 4]
    assert torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(storage)[3].item() == 4


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.untyped_storage().resize_(0), "cannot be resized"),
        (lambda x: x.untyped_storage()[:2], "cannot be sliced"),
        (lambda x: x.untyped_storage().copy_(torch.UntypedStorage(1)), "cannot copy 1 bytes"),
        (ForkingPickler.dumps, "cannot be shared"),
        (lambda x: torch.from_dlpack(torch.to_dlpack(x)) + 1, "not made by anygpu"),
    ],
)
def test_what_a_storage_cannot_do_raises(misuse, message):
    with pytest.raises(anygpu.Error, match=message):
        misuse(torch.ones(2).to(DEVICE))
