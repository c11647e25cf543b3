"""What a folder's files say, and what is wrong with them."""

import json
import shutil

import pytest

import anygpu
from anygpu.onnx.hub import Address
from tests.language import folders

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(folders.tiny("llama"), tmp_path / "größe 尺寸")


@pytest.fixture
def opened(folder, device):
    return lambda: anygpu.LanguageModel(folder, device, fallback=False)


def edit(path, change):
    change(contents := json.loads(path.read_text()))
    path.write_text(json.dumps(contents))


@pytest.mark.parametrize(
    "name", ["genai_config.json", "tokenizer.json", "model.onnx", "model.onnx.data"]
)
def test_a_missing_or_damaged_file_is_named(folder, opened, name):
    (folder / name).write_text("{")
    with pytest.raises(anygpu.ModelError, match=name):
        opened()
    (folder / name).unlink()
    with pytest.raises(anygpu.ModelError, match=name):
        opened()


def test_other_paths_are_refused(folder, opened, tmp_path):
    with pytest.raises(anygpu.ModelError, match="does not exist"):
        anygpu.LanguageModel(tmp_path / "absent")
    with pytest.raises(anygpu.ModelError, match=r"no \.onnx file"):
        anygpu.LanguageModel(folders.checkpoint("llama"))
    edit(folder / "genai_config.json", lambda x: x["model"]["decoder"].update(filename="../m.onnx"))
    with pytest.raises(anygpu.ModelError, match="outside its folder"):
        opened()


def test_files_as_windows_saves_them_give_the_same(folder, opened, llama):
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert opened().generate(HELLO, max_tokens=5) == llama.generate(HELLO, max_tokens=5)


def test_defaults_and_ends_come_from_the_files(folder, opened, llama):
    settings = {"temperature": 1.4, "top_k": 7, "top_p": 0.9, "repetition_penalty": 1.2}
    expected = llama.generate("Hello", max_tokens=9, seed=1, **settings)

    def change(config):
        config["search"].update(settings, do_sample=True)
        config["model"]["eos_token_id"] = [folders.END, expected.tokens[5]]

    edit(folder / "genai_config.json", change)
    reply = opened().generate("Hello", seed=1)
    assert (reply.tokens, reply.finish_reason) == (expected.tokens[:5], "stop")


def test_a_template_may_lie_in_the_tokenizers_settings(folder, opened, llama):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(anygpu.InputError, match="has no chat template"):
        opened().generate(HELLO)
    source = folders.TEMPLATE.replace(
        "<|end|>", "{% generation %}{{ eos_token }}{% endgeneration %}{{ '' }}"
    )
    listed = [{"name": "tools", "template": "?"}, {"name": "default", "template": source}]
    edit(folder / "tokenizer_config.json", lambda x: x.update(chat_template=listed))
    assert opened().generate(HELLO, max_tokens=5) == llama.generate(HELLO, max_tokens=5)


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", anygpu.ModelError, "unsafe"),
        ("{{ messages.clear() }}", anygpu.ModelError, "unsafe"),
        ("{% include 'tokenizer.json' %}", anygpu.ModelError, "template .* has failed"),
        ("{% if %}", anygpu.ModelError, "template .* has failed"),
        (
            "{{ raise_exception('roles must alternate') }}",
            anygpu.InputError,
            "roles must alternate",
        ),
    ],
)
def test_a_template_runs_in_a_sandbox(folder, opened, template, error, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(error, match=message):
        opened().generate(HELLO)


def test_a_message_is_no_template(llama):
    tokens = llama._tokenizer.encode_chat(
        [{"role": "user", "content": "{{ 6*7 }}"}], for_reply=False
    )
    assert "{{ 6*7 }}" in llama._tokenizer._tokenizer.decode(tokens)


@pytest.mark.parametrize("within", ["", "cpu/int4"])
def test_a_folder_on_the_hub(tmp_path, monkeypatch, device, llama, within):
    snapshot = tmp_path / "commit"
    shutil.copytree(folders.tiny("llama"), snapshot / within)
    names = [x.relative_to(snapshot).as_posix() for x in snapshot.rglob("*") if x.is_file()]
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: snapshot / name)
    model = anygpu.LanguageModel(f"hf://owner/model@v1/{within}", device, fallback=False)
    assert model.generate(HELLO, max_tokens=5) == llama.generate(HELLO, max_tokens=5)
    assert Address.of_folder(f"hf://owner/model@v1/{within}") == Address(
        "owner/model", "v1", within
    )
    with pytest.raises(anygpu.ModelError, match="must have the form"):
        anygpu.LanguageModel("hf://owner")
