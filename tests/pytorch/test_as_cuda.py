"""Programs that were written for CUDA, under `anygpu exec --all`."""

from pathlib import Path

from tests.pytorch import programs

EXEC = ("-m", "anygpu", "exec", "--all", "--report")


def test_a_training_script_runs_unchanged(tmp_path):
    source = """
        import io, sys
        import pytest, torch
        from torch import nn

        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        device = torch.device("cuda:0")
        torch.cuda.set_device(device)
        torch.cuda.manual_seed_all(0)
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        assert torch.cuda.get_device_name(0) and torch.cuda.get_device_capability() >= (7, 0)

        model = nn.DataParallel(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))).cuda()
        optimiser = torch.optim.AdamW(model.parameters(), 0.05, fused=True)
        scaler, losses = torch.amp.GradScaler("cuda", 128), []
        batches = torch.utils.data.DataLoader(torch.randn(16, 8), 8, pin_memory=True)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for x in [*batches] * 4:
            x = x.to(device, non_blocking=True)
            assert x.is_cuda and x.to("cuda") is x and x.cuda() is x and not x.cpu().is_cuda
            optimiser.zero_grad()
            with torch.autocast(device.type), torch.cuda.nvtx.range("forward"):
                assert torch.is_autocast_enabled() and (y := model(x)).dtype == torch.float16
                loss = nn.functional.mse_loss(y, torch.ones(8, 1, device="cuda"))
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            losses.append(loss.item())
        end.record()
        torch.cuda.synchronize()
        assert losses[-1] < losses[0] and scaler.get_scale() == 128
        assert start.elapsed_time(end) > 0 < torch.cuda.max_memory_allocated(device)

        with torch.cuda.amp.autocast(dtype=torch.bfloat16):
            assert model(x.cpu()).dtype == torch.bfloat16
        assert torch.cuda.amp.GradScaler().is_enabled()
        seeded = torch.Generator("cuda").manual_seed(0)
        made = [
            *(torch.randn(2, device=device, generator=seeded), torch.arange(2.0, device="cuda")),
            torch.tensor([1.0, 2], device="cuda"),
            torch.zeros_like(x[0, :2].cpu(), device=device),
            *(torch.cuda.FloatTensor([1, 2]), torch.arange(2).type(torch.cuda.FloatTensor)),
            nn.Linear(2, 2, device="cuda").bias,
        ]
        with torch.device("cuda"):
            made.append(torch.ones(2))
        assert torch.stack(made).device == x.device

        torch.save(model.state_dict(), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")
        torch.testing.assert_close(loaded, model.state_dict())
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.compile(lambda x: x * 2 + torch.ones(8, device="cuda"))(x).is_cuda
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            x + x
        assert sum(event.self_device_time_total for event in profile.key_averages()) > 0

        with pytest.raises(Exception, match="needs real CUDA"):
            torch.cuda.CUDAGraph()
        with pytest.raises(Exception, match="no device anygpu:1"):
            torch.zeros(1, device="cuda:1")
        torch.distributed.init_process_group("nccl", f"file://{sys.argv[1]}", rank=0, world_size=1)
        nn.parallel.DistributedDataParallel(model.module, device_ids=[0])(x).sum().backward()
    """
    _, errors = programs.run(source, tmp_path, before=EXEC, arguments=[tmp_path / "store"])
    assert "vulkan:0" in errors and "on the CPU" not in errors


def test_older_and_rarer_spellings(tmp_path):
    source = """
        import io
        import torch
        from torch import nn

        x = torch.ones(2, 2).cuda()
        assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.HalfTensor)
        assert not isinstance(x.cpu(), torch.cuda.FloatTensor) and x.cpu().type(x.type()).is_cuda
        assert not hasattr(x, "__cuda_array_interface__")
        with torch.cuda.device_of(x):
            assert torch.tril_indices(2, 2, device="cuda").tolist() == [[0, 1, 1], [0, 0, 1]]
        assert torch.asarray([1], device="cuda").is_cuda
        torch.cuda.default_generators[0].manual_seed(5)
        assert torch.cuda.initial_seed() == 5
        with torch.device("cuda"):
            assert torch.tensor(1).is_cuda and torch.as_tensor([1]).is_cuda
        with torch.device("meta"):
            assert torch.tensor(1).is_meta

        class Scripted(nn.Linear):
            def forward(self, x):
                return x @ self.weight + torch.tensor([1.0, 2.0], device=x.device)

        expected = (model := Scripted(2, 2))(x.cpu())
        if hasattr(torch.jit, "load"):
            torch.jit.save(torch.jit.script(model), file := io.BytesIO())
            loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")
            torch.testing.assert_close(loaded(x).cpu(), expected)
        torch.testing.assert_close(nn.parallel.data_parallel(model.cuda(), x, [0]).cpu(), expected)
        torch.save(x.cpu(), file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), lambda data, _: data.cuda(0)).equal(x)

        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        assert (torch.Tensor([1, 2]) + torch.tensor([1, 2]) + nn.Linear(2, 2).bias).is_cuda
        assert torch.FloatTensor([1]).is_cpu
        torch.set_default_tensor_type(torch.DoubleTensor)
        assert (torch.Tensor([1]) + torch.ones(1)).type() == "torch.DoubleTensor"
    """
    programs.run(source, tmp_path, before=EXEC, ANYGPU_TORCH_FALLBACK="0")


def test_libraries_that_look_for_cuda_import_and_train(tmp_path):
    source = """
        import sys
        import bitsandbytes, diffusers.models, lightning, peft, torch, transformers

        _, folder, root = sys.argv
        sys.path.append(root)
        from tests.pytorch import tiny

        data = [{"input_ids": x, "labels": x} for x in torch.randint(2, 60, (2, 8))]
        settings = transformers.TrainingArguments(folder, max_steps=1, report_to=[])
        model = peft.get_peft_model(tiny.llama(), peft.LoraConfig()).cuda()
        with tiny.on_the_gpu():
            transformers.Trainer(model, settings, train_dataset=data).train()
        assert all(x.is_cuda for x in model.parameters())
    """
    programs.run(source, tmp_path, before=EXEC, arguments=[tmp_path, Path(__file__).parents[2]])


def test_without_a_gpu_there_is_still_no_cuda(tmp_path):
    source = "import torch; assert not torch.cuda.is_available() and torch.ones(1).pin_memory()"
    programs.run(source, tmp_path, before=EXEC, ANYGPU_DEVICE="cpu")
