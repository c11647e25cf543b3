"""Two ranks over gloo, on loopback. One run of them serves all the tests."""

import sys

import pytest
import torch
from torch import nn

from tests.pytorch import programs

VARIANTS = {
    "plain": {},
    "device_ids": {"device_ids": [0]},
    "unused": {"find_unused_parameters": True},
    "static": {"static_graph": True},
    "views": {"gradient_as_bucket_view": True},
    "no_sync": {},
    "hook": {},
}
STEPS = 3


class Network(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8).eval(), nn.Linear(8, 1))
        self.layers[1].running_mean.normal_()
        self.spare = nn.Linear(4, 1) if variant in ("unused", "static") else None

    def forward(self, x):
        return self.layers(x).square().mean()


def batches():
    """By step, rank and half."""
    return torch.randn(STEPS, 2, 2, 3, 4, generator=torch.Generator().manual_seed(1))


def descend(model):
    with torch.no_grad():
        for weights in model.parameters():
            if weights.grad is not None:
                weights -= 0.1 * weights.grad
    model.zero_grad()


def train_rank(variant, rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    torch.manual_seed(rank)  # so that the weights and the buffers have to be broadcast
    model = nn.parallel.DistributedDataParallel(Network(variant).to("anygpu"), **VARIANTS[variant])
    if variant == "hook":
        model.register_comm_hook(None, allreduce_hook)
    for batch in batches()[:, rank]:
        if variant == "no_sync":
            with model.no_sync():
                (model(batch[0].to("anygpu")) / 2).backward()
            (model(batch[1].to("anygpu")) / 2).backward()
        else:
            batch = batch.flatten(0, 1)
            model(batch if variant == "device_ids" else batch.to("anygpu")).backward()
        descend(model)
    return model.module.state_dict()


def collectives(rank, device):
    """What each collective leaves in this rank's tensors."""
    import torch.distributed as dist

    def mine():
        return (torch.arange(4.0) + 10 * rank).to(device)

    def blank(size=4):
        return torch.full((size,), -1.0).to(device)

    found = {name: mine() for name in ("sum", "max", "broadcast", "async", "future", "polled")}
    dist.all_reduce(found["sum"])
    dist.all_reduce(found["max"], dist.ReduceOp.MAX)
    dist.broadcast(found["broadcast"], 1)
    dist.reduce(reduced := mine(), 0)
    found["reduce"] = reduced if rank == 0 else None
    dist.all_gather(found.setdefault("all_gather", [blank(), blank()]), mine())
    dist.all_gather_into_tensor(found.setdefault("into_tensor", blank(8)), mine())
    dist.gather(mine(), found.setdefault("gather", [blank(), blank()] if rank else None), 1)
    dist.scatter(found.setdefault("scatter", blank()), [mine(), -mine()] if rank else None, 1)
    dist.reduce_scatter_tensor(found.setdefault("reduce_scatter", blank(2)), mine())
    dist.all_to_all_single(found.setdefault("all_to_all", blank()), mine())
    dist.all_reduce(found.setdefault("part", mine())[1:3])
    dist.all_reduce(found.setdefault("parameter", nn.Parameter(mine())))
    with torch.inference_mode():
        dist.all_reduce(found.setdefault("inference", mine()))
    dist.barrier()
    dist.all_gather_object(found.setdefault("objects", [None, None]), rank)

    # Rank 1 joins only after a message that rank 0 sends once it has begun.
    if rank == 1:
        found["sender"] = dist.recv(found.setdefault("received", blank()))
    work = dist.all_reduce(found["async"], async_op=True)
    if rank == 0:
        dist.send(mine(), 1)
    work.wait()
    found["value"] = dist.all_reduce(found["future"], async_op=True).get_future().wait()
    work = dist.all_reduce(found["polled"], async_op=True)
    while not work.is_completed():
        pass
    works = dist.irecv(found.setdefault("swap", blank()), 1 - rank), dist.isend(mine(), 1 - rank)
    for work in works:
        work.wait()
    return found


def main(rank, folder):
    import torch.distributed as dist

    import anygpu.torch

    anygpu.torch.allow_fallback(False)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/a", 2), rank=rank, world_size=2)
    found = {variant: train_rank(variant, rank) for variant in VARIANTS}
    found |= {device: collectives(rank, device) for device in ("cpu", "anygpu")}
    dist.destroy_process_group()

    dist.init_process_group(store=dist.FileStore(f"{folder}/b", 2), rank=rank, world_size=2)
    found["default"] = [torch.ones(1), torch.ones(1).to("anygpu")]
    for x in found["default"]:
        dist.all_reduce(x)
    dist.barrier()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"peer|Connection"):
            dist.all_reduce(torch.ones(1).to("anygpu"))
    torch.save(found, f"{folder}/{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    source = f"""
        import sys
        sys.path.insert(0, {str(pytestconfig.rootpath)!r})
        from tests.pytorch.test_data_parallel import main
        main(int(sys.argv[1]), sys.argv[2])
    """
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    processes = [
        programs.start(source, folder, arguments=[rank, folder], GLOO_SOCKET_IFNAME=loopback)
        for rank in range(2)
    ]
    try:
        for process in processes:
            programs.finish(process)
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_ranks_end_with_the_weights_of_one_process(ranks, variant):
    torch.manual_seed(0)
    model = Network(variant)
    for batch in batches():
        model(batch.flatten(0, 2)).backward()
        descend(model)
    for found in ranks:
        assert {x.device.type for x in found[variant].values()} == {"anygpu"}
        torch.testing.assert_close(found[variant], model.state_dict(), check_device=False)


def test_collectives_give_what_they_do_on_the_cpu(ranks):
    for found in ranks:
        torch.testing.assert_close(found["anygpu"], found["cpu"], check_device=False)
        assert found["anygpu"]["sum"].tolist() == [10, 12, 14, 16]
        assert found["anygpu"]["value"][0].device.type == "anygpu"


def test_the_default_backend_serves_both_devices(ranks):
    assert [x.item() for found in ranks for x in found["default"]] == [2] * 4
