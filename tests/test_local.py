import hashlib
from dataclasses import replace
from pathlib import Path

import httpx2
import jinja2
import pytest
from helpers import Sum, add, asks, make_cases

from agentlab import Model, ModelUnavailable, Run, compare, tool
from agentlab.models import local
from agentlab.models.local import download, server
from agentlab.plain import compute_digest

SMALLEST_MODEL = "local:135M"


def test_model_name_selects_weights():
    assert Model("local").name == "SmolLM2-1.7B-Instruct-Q4_0"
    assert Model("local:360m").name == "SmolLM2-360M-Instruct-Q8_0"
    assert Model("local:3b").name == "SmolLM3-3B-Q4_0"
    assert Model("models/mine.gguf").name == "mine"
    assert Model("local", base_url="http://127.0.0.1:1/v1").weights is None
    with pytest.raises(ValueError, match="local:135M"):
        Model("local:7B")


def test_origin_of_the_default_model_keeps_its_recording_directory():
    assert compute_digest(Model("local").origin, 8) == "5c28c296"


def test_sharded_checkpoint_lists_every_shard():
    names = [name for name in local.find_weights("local:3B").checksums if "safetensors" in name]
    assert names == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.mark.parametrize(("name", "prefix"), [("local", ""), ("local:3B", "<think>\n\n</think>\n")])
def test_chat_template_starts_every_assistant_turn_with_the_prefix(name, prefix):
    template = server.build_chatml_template(local.find_weights(name).family.assistant_prefix)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert jinja2.Template(template).render(messages=messages, add_generation_prompt=True) == (
        f"<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n{prefix}b<|im_end|>\n"
        f"<|im_start|>assistant\n{prefix}"
    )


async def test_server_starts_only_on_the_first_call():
    async def return_constant(run, _):
        return "ok"

    missing = Model("missing.gguf")
    assert (await compare([return_constant], make_cases(), model=missing)).trials.passed.all()
    with pytest.raises(ModelUnavailable, match="Cannot start missing"):
        await compare([asks], make_cases(), model=missing)


def test_failed_download_leaves_no_usable_file(monkeypatch, capsys):
    def download_corrupt_file(repository, name, revision, local_dir):
        local_dir.mkdir(exist_ok=True)
        (local_dir / name).write_bytes(b"not the model")

    def interrupt_conversion(checkpoint, target, model):
        target.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setenv("AGENTLAB_CACHE", "cache")
    monkeypatch.setattr(download, "hf_hub_download", download_corrupt_file)
    weights = local.find_weights(SMALLEST_MODEL)
    with pytest.raises(ModelUnavailable, match="failed its checksum"):
        download.ensure_gguf_file(weights)
    assert "0.3 GB" in capsys.readouterr().err and not list(Path("cache").rglob("*.json"))

    checksums = {"config.json": hashlib.sha256(b"not the model").hexdigest()}
    monkeypatch.setattr(type(weights), "checksums", checksums)
    monkeypatch.setattr(download, "convert_checkpoint", interrupt_conversion)
    with pytest.raises(KeyboardInterrupt):
        download.ensure_gguf_file(replace(weights))
    assert not list(Path("cache").glob("*.gguf"))


@pytest.mark.slow
async def test_embedded_model_answers_renders_tools_and_requires_its_key():
    async def ask_typed(run, _):
        return await run.ask("The numbers are a=2 and b=3.", Sum, max_tokens=40)

    model = Model(SMALLEST_MODEL, temperature=0)
    results = await compare([ask_typed], make_cases(), model=model)
    assert results.trials.status[0] == "ok" and results.trials.output_tokens[0] > 5

    # A GGUF path uses the chat template that is stored in the file.
    file_run = Run(Model(str(download.ensure_gguf_file(model.weights)), temperature=0))
    assert "Paris" in await file_run.ask("What is the capital of France?", max_tokens=20)
    tool_schemas = [
        {"type": "function", "function": {"name": "add", "parameters": tool(add).parameters}}
    ]
    for run in (file_run, Run(model)):
        messages = [{"role": "user", "content": "Hello"}]
        without_tools, with_tools = [
            await run.chat(messages, max_tokens=1, tools=t) for t in (None, tool_schemas)
        ]
        assert with_tools.span.usage.input > without_tools.span.usage.input + 40

    url = local.serve_weights(model.weights).url
    assert url.startswith("http://127.0.0.1:")
    with httpx2.Client(trust_env=False, headers={"origin": "https://page.example"}) as client:
        rejection = client.post(f"{url}/chat/completions", json={"messages": messages})
        listing = client.get(f"{url}/models")
    assert rejection.status_code == 401 and ".gguf" not in listing.text
    assert listing.headers.get("access-control-allow-origin") not in ("*", "https://page.example")
