"""Download, verification and caching of a published checkpoint."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path

from agentlab.errors import ModelUnavailable
from agentlab.models.local.catalog import Published
from agentlab.models.local.convert import convert_checkpoint


def ensure_gguf_file(model: Published) -> Path:
    """Return the path of the GGUF file of `model`, downloading and converting it if absent."""
    cache_directory = Path(os.environ.get("AGENTLAB_CACHE") or user_cache_path("agentlab"))
    gguf_path = cache_directory / f"{model.name}.gguf"
    if gguf_path.exists():
        return gguf_path
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / f"{model.name}.lock"):
        if not gguf_path.exists():
            print(
                f"Downloading {model.repository}: {model.download_gb} GB, once. "
                f"{model.kept_gb} GB stays in {cache_directory}.",
                file=sys.stderr,
                flush=True,
            )
            # The final rename is atomic. A later attempt reuses the completed downloads.
            staging_directory = cache_directory / f"{model.name}.partial"
            for name, checksum in model.checksums.items():
                _download_file(model, name, checksum, staging_directory)
            convert_checkpoint(staging_directory, staging_directory / gguf_path.name, model)
            (staging_directory / gguf_path.name).replace(gguf_path)
            shutil.rmtree(staging_directory)
    return gguf_path


def _download_file(model: Published, name: str, checksum: str, directory: Path) -> None:
    try:
        hf_hub_download(model.repository, name, revision=model.revision, local_dir=directory)
    except Exception as error:
        raise ModelUnavailable(f"Cannot download {name} of {model.repository}: {error}") from None
    with (directory / name).open("rb") as file:
        is_valid = hashlib.file_digest(file, "sha256").hexdigest() == checksum
    if not is_valid:
        (directory / name).unlink()
        raise ModelUnavailable(f"{name} of {model.repository} failed its checksum. Try again.")
