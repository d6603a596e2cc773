"""Conversion of a SmolLM checkpoint to a GGUF file for llama.cpp, without torch."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (registers the bfloat16 dtype with NumPy)
import numpy as np
from safetensors import safe_open
from tqdm import tqdm

from agentlab.models.local.catalog import Published


def convert_checkpoint(checkpoint: Path, output_path: Path, model: Published) -> None:
    """Write the `checkpoint` directory of `model` to `output_path` as GGUF."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output_path, model.family.architecture)
    _add_hyperparameters(writer, config)
    _add_vocabulary(writer, checkpoint, model.family.pre_tokenizer)
    for shard_path in sorted(checkpoint.glob("*.safetensors")):
        _add_tensors(writer, shard_path, config, model.quantisation)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tensors(
    writer: gguf.GGUFWriter, shard_path: Path, config: dict[str, Any], quantisation: str
) -> None:
    # SmolLM3 has Llama's tensor names and layout.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with safe_open(shard_path, "numpy") as tensors:
        for source in tqdm(tensors.keys(), desc="Converting", unit="tensor"):
            name = names.get_name(source, try_suffixes=(".weight",))
            if name is None:
                raise ValueError(f"{source} is not a Llama tensor")
            weights = tensors.get_tensor(source).astype(np.float32)
            if head_count := head_counts.get(source.split(".")[-2]):
                # llama.cpp rotates neighbouring rows; the checkpoint pairs each head's two halves.
                halves = weights.reshape(head_count, 2, -1, weights.shape[1])
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
            if weights.ndim == 1:
                writer.add_tensor(name, weights)
                continue
            # The embedding is also the output layer, which is most sensitive to quantisation.
            tensor_type = gguf.GGMLQuantizationType["Q8_0" if "embd" in name else quantisation]
            writer.add_tensor(
                name, gguf.quants.quantize(weights, tensor_type), raw_dtype=tensor_type
            )


def _add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path, pre_tokenizer: str) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    token_ids = tokenizer["model"]["vocab"]
    added_types = {}
    for token in tokenizer["added_tokens"]:
        token_ids[token["content"]] = token["id"]
        added_types[token["content"]] = (
            gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        )
    tokens = sorted(token_ids, key=token_ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([added_types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)
