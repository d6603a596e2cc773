"""The MiniLM embedding model on ONNX Runtime, and calls to any embedding function."""

import asyncio
import os
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from agentlab import threads
from agentlab.errors import ModelUnavailable
from agentlab.fingerprint import compute_fingerprint
from agentlab.memory.index import FloatArray
from agentlab.tools.wrappers import get_function_name

Embed = Callable[[list[str]], Any]
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_BATCH_SIZE = 32
_load_lock = threading.Lock()


def is_minilm_installed() -> bool:
    """Return whether the packages of the `embeddings` extra are installed."""
    return all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub")))


def resolve_embed_function(embed: Embed | str | None) -> Embed | None:
    """Return the function that the option `embed` selects, or None for no embeddings."""
    if embed is None or callable(embed):
        return embed
    if embed != "auto":
        raise TypeError(f'embed must be a function, "auto" or None; got {embed!r}.')
    return minilm if is_minilm_installed() else None


def get_embed_identity(embed: Embed | str | None) -> str | None:
    """Return the identifier of `embed` in recording keys.

    "auto" is not resolved, so that replay does not depend on the installed packages.
    """
    if not callable(embed):
        return embed
    if embed is minilm:
        return "minilm"
    return f"{get_function_name(embed)} {compute_fingerprint(embed)}"


def minilm(texts: list[str]) -> FloatArray:
    """Embed the first 256 tokens of each of `texts` with all-MiniLM-L6-v2, an English model.

    Returns one unit vector of 384 dimensions per text.
    """
    with _load_lock:
        tokenizer, session = _load_minilm()
    vectors = np.zeros((len(texts), 384), np.float32)
    # Batching texts of similar length minimizes padding.
    indices_by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    for start in range(0, len(texts), _BATCH_SIZE):
        batch_indices = indices_by_length[start : start + _BATCH_SIZE]
        encodings = tokenizer.encode_batch([texts[index] for index in batch_indices])
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        vectors[batch_indices] = (session.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
    return _normalize_vectors(vectors)


@cache
def _load_minilm() -> tuple[Any, Any]:
    if not is_minilm_installed():
        raise ModelUnavailable('MiniLM needs the `embeddings` extra: pip install ".[embeddings]".')
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    onnxruntime.disable_telemetry_events()
    try:
        tokenizer_path, weights_path = (
            hf_hub_download(REPOSITORY, name, revision=REVISION)
            for name in ("tokenizer.json", "onnx/model.onnx")
        )
    except Exception as error:
        raise ModelUnavailable(
            f"Cannot download {REPOSITORY}: {error}. With embed=None, search uses keywords alone."
        ) from None
    tokenizer = Tokenizer.from_file(tokenizer_path)
    tokenizer.truncation = Truncation(256)
    tokenizer.padding = Padding()
    options = onnxruntime.SessionOptions()
    # Busy-waiting threads would compete for CPU with the search and a local chat model.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(weights_path, options, ["CPUExecutionProvider"])
    return tokenizer.compile(), session


async def embed_texts(embed: Embed, texts: list[str]) -> FloatArray:
    """Call `embed` on `texts` in a worker thread, and return one unit vector per text."""
    result = await threads.await_if_needed(await asyncio.to_thread(embed, texts))
    vectors = np.asarray(result, np.float32)
    if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
        raise ValueError("embed must take a list of texts, and give a vector of numbers for each.")
    return _normalize_vectors(vectors)


def _normalize_vectors(vectors: FloatArray) -> FloatArray:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / norms.clip(1e-12), np.float32)
