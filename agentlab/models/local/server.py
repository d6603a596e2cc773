"""The in-process llama.cpp server. It listens on loopback and requires a random API key."""

import atexit
import json
import secrets
import threading
from importlib.resources import files
from pathlib import Path
from typing import Any

import gguf
import psutil
import xllamacpp

from agentlab.errors import ModelUnavailable
from agentlab.models.address import Address
from agentlab.models.local.catalog import File, Weights
from agentlab.models.local.download import ensure_gguf_file

CONTEXT_TOKENS = 8192

_servers: dict[Weights, tuple[Any, Address]] = {}
_start_lock = threading.Lock()
atexit.register(_servers.clear)


def ensure_server(weights: Weights) -> Address:
    """Return the address of the server for `weights`, starting it on first use."""
    with _start_lock:
        if weights not in _servers:
            try:
                _servers[weights] = _start_server(weights)
            except (OSError, ValueError, RuntimeError) as error:
                raise ModelUnavailable(f"Cannot start {weights.name}: {error}") from None
        return _servers[weights][1]


def _start_server(weights: Weights) -> tuple[Any, Address]:
    if isinstance(weights, File):
        path = weights.path
        template = _read_chat_template(weights.path)
    else:
        path = ensure_gguf_file(weights)
        template = build_chatml_template(weights.family.assistant_prefix)
    key = secrets.token_urlsafe(32)
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.model_alias = {weights.name}  # The unauthenticated /models would show the path.
    params.chat_template = add_tool_support(template)
    params.n_ctx = CONTEXT_TOKENS
    params.n_parallel = 1
    params.cache_ram_mib = 2048
    thread_count = _count_usable_cores()
    params.cpuparams.n_threads = thread_count
    params.cpuparams_batch.n_threads = thread_count
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [key]
    params.cors_origins = "https://none.invalid"
    params.cors_origins_explicit = True
    params.cors_credentials = False
    params.ui = False
    params.endpoint_slots = False
    # On a CPU, flash attention nearly halves the output rate after a long prompt.
    params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    params.verbosity = 0
    server = xllamacpp.Server(params)
    return server, Address(f"{server.listening_address}/v1", key)


def build_chatml_template(assistant_prefix: str = "") -> str:
    """Return a ChatML template that starts every assistant turn with `assistant_prefix`."""
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{{ " + json.dumps(assistant_prefix) + " if message.role == 'assistant' else '' }}"
        "{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + assistant_prefix + "{% endif %}"
    )


def add_tool_support(template: str) -> str:
    """Return the chat `template`, extended to render tools. llama.cpp ignores them otherwise."""
    if "tools" in template:
        return template
    return files(__package__).joinpath("tools.jinja").read_text("utf-8") + template


def _read_chat_template(path: Path) -> str:
    template = gguf.GGUFReader(path).get_field(gguf.Keys.Tokenizer.CHAT_TEMPLATE)
    return template.contents() if template else build_chatml_template()


def _count_usable_cores() -> int:
    process = psutil.Process()
    physical_count = psutil.cpu_count(logical=False) or 1
    allowed_count = (
        len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else physical_count
    )
    return int(min(physical_count, allowed_count))
