"""The libraries around PyTorch, unmodified and with their default or automatic device."""

import copy

import accelerate
import bitsandbytes
import diffusers
import lightning
import peft
import pytest
import safetensors.torch
import sentence_transformers
import torch
import transformers
from torch.testing import assert_close

from tests.pytorch import programs, tiny
from tests.pytorch.tiny import on_the_gpu

DEVICE = torch.device("anygpu", 0)
TOKENS = torch.arange(2, 14).view(2, 6)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    tiny.llama().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


def fine_tuned(output, resumed=None):
    adapters = peft.LoraConfig(r=8, lora_dropout=0.3, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(tiny.llama().bfloat16(), adapters)
    texts = [torch.arange(2, 2 + length) for length in (9, 9, 13, 11)]
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "bf16": True}
    quiet = {"report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(output, learning_rate=0.01, **settings, **quiet)
    rows = [{"input_ids": x, "labels": x} for x in texts]
    transformers.Trainer(model, arguments, train_dataset=rows).train(resumed)
    return peft.get_peft_model_state_dict(model)


def test_a_lora_fine_tune_in_bfloat16_resumes_to_the_same_weights(tmp_path):
    with on_the_gpu():
        whole = fine_tuned(tmp_path / "whole")
        resumed = fine_tuned(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2"))
    assert all(x.device == DEVICE and x.any() for x in whole.values())
    assert_close(resumed, whole, rtol=0, atol=0)

    on_cpu = peft.PeftModel.from_pretrained(tiny.llama(), tmp_path / "whole/checkpoint-4")
    assert_close(peft.get_peft_model_state_dict(on_cpu), {k: x.cpu() for k, x in whole.items()})


def test_a_trainer_that_is_told_to_use_the_cpu_does(tmp_path):
    assert transformers.TrainingArguments(tmp_path, use_cpu=True).device.type == "cpu"


def test_a_device_map_and_pipelines(folder):
    options = {"max_new_tokens": 2, "do_sample": False}
    expected = transformers.pipeline("text-generation", folder, device="cpu")("w1 w2", **options)
    for placing in ({}, {"device": 0}, {"device_map": "auto"}):
        with on_the_gpu():
            generator = transformers.pipeline("text-generation", folder, **placing)
            assert generator("w1 w2", **options) == expected
        assert generator.model.device == generator.device == DEVICE


def test_safetensors(tmp_path):
    tensors = {"x": torch.randn(3, 4, device=DEVICE), "y": torch.arange(3, device=DEVICE)}
    safetensors.torch.save_file(tensors, path := tmp_path / "file.safetensors")
    for device in ("anygpu", "anygpu:0", 0):
        assert_close(safetensors.torch.load_file(path, device=device), tensors)
    with safetensors.safe_open(path, framework="pt", device="anygpu") as file:
        assert_close(file.get_slice("x")[1:], tensors["x"][1:])
    assert safetensors.torch.load_file(path)["x"].is_cpu


def test_a_4_bit_model(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    with on_the_gpu(), torch.no_grad():
        model = load(folder, quantization_config=config)
        found = model(TOKENS.to(DEVICE)).logits
    weight = model.model.layers[0].mlp.up_proj.weight
    assert isinstance(weight, bitsandbytes.nn.Params4bit) and weight.device == DEVICE

    expected = tiny.llama()
    for name, x in expected.model.layers.named_parameters():
        if "proj" in name:
            packed = bitsandbytes.functional.quantize_4bit(x.data, quant_type="nf4")
            x.data = bitsandbytes.functional.dequantize_4bit(*packed)
    assert_close(found.cpu(), expected(TOKENS).logits, rtol=1e-4, atol=1e-5)


def test_sentence_transformers(folder):
    texts = ["w1 w2 w3", "w4"]
    expected = sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(texts)
    with on_the_gpu():
        model = sentence_transformers.SentenceTransformer(str(folder))
        assert_close(model.encode(texts), expected, rtol=1e-4, atol=1e-5)
    assert model.device == DEVICE


def test_a_diffusion_pipeline():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(sample_size=8, **blocks, **sizes)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())

    def picture():
        seeded = torch.Generator().manual_seed(0)
        return pipeline(generator=seeded, num_inference_steps=2, output_type="np").images

    expected = picture()
    with on_the_gpu():
        pipeline.to("anygpu")
        assert_close(picture(), expected, rtol=1e-3, atol=1e-3)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(4, 1), set()

    def training_step(self, x):
        self.seen.add(((y := self.layer(x)).device, y.dtype))
        return (y - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)]
)
def test_a_lightning_fit(precision, dtype):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    batches = torch.utils.data.DataLoader(torch.randn(8, 4), 4)
    expected = copy.deepcopy(model := Regression())
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(expected, batches)
    with on_the_gpu():
        lightning.Trainer(max_epochs=1, precision=precision, **quiet).fit(model, batches)
    assert model.seen == {(DEVICE, dtype)}
    tolerance = 8 * torch.finfo(dtype).eps
    assert_close(model.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)
    assert lightning.Fabric(accelerator="gpu").device == DEVICE


def test_accelerate_finds_a_batch_that_fits():
    @accelerate.find_executable_batch_size(starting_batch_size=2)
    def allocated(size):
        return torch.empty(2**42 if size > 1 else 1, device=DEVICE)

    assert allocated().shape == (1,)


def test_the_import_may_come_first_and_loads_none_of_them(tmp_path):
    source = """
        import sys, anygpu.torch
        assert not {"safetensors", "transformers", "lightning"} & {*sys.modules}
        import torch, safetensors.torch
        safetensors.torch.save_file({"x": torch.ones(1)}, sys.argv[1])
        assert safetensors.torch.load_file(sys.argv[1], "anygpu")["x"].device.type == "anygpu"
    """
    programs.run(source, tmp_path, arguments=[tmp_path / "file"])
