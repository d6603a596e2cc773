"""Key management and authenticated encryption for the long-term store."""

import hmac
import os
import secrets
from functools import lru_cache
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from filelock import FileLock
from platformdirs import user_config_path

from agentlab.files import write_atomic

KEY_VARIABLE = "AGENTLAB_MEMORY_KEY"


class StoreError(Exception):
    """A long-term store cannot be opened, read or written."""


def get_key_path() -> Path:
    """Return the path of the default key file, in the user's configuration directory."""
    return user_config_path("agentlab") / "memory.key"


def find_key(explicit_key: str | bytes | None, store_path: Path, is_new: bool) -> bytes:
    """Return `explicit_key`, else the key in the environment, else the key file's content.

    A missing key file is created only if the store at `store_path` is new (`is_new`).
    """
    key = os.environ.get(KEY_VARIABLE) if explicit_key is None else explicit_key
    if key is None:
        key = _load_or_create_key(store_path, is_new)
    if not key or not isinstance(key, str | bytes):
        raise ValueError(f"The key (key= or {KEY_VARIABLE}) must be text or bytes, and not empty.")
    return key.encode() if isinstance(key, str) else key


def _load_or_create_key(store_path: Path, is_new: bool) -> str:
    path = get_key_path()
    if path.parent.resolve() == store_path.parent:
        raise StoreError(f"{store_path} is in the key file's directory. Use another directory.")
    if not path.exists():
        if not is_new:
            raise StoreError(
                f"{store_path} needs its key, and there is none in key=, {KEY_VARIABLE} or {path}."
            )
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            if not path.exists():
                write_atomic(path, [secrets.token_urlsafe(32).encode()], mode=0o600)
    return path.read_text("utf-8").strip()


@lru_cache(maxsize=64)
def _derive_key(key: bytes, salt: bytes) -> bytes:
    return Scrypt(salt, length=64, n=2**15, r=8, p=1).derive(key)


class Cipher:
    """AES-GCM encryption and HMAC labels, with keys derived from one secret."""

    def __init__(self, key: bytes, salt: bytes | None) -> None:
        """Derive the keys from `key` and `salt`. Without `salt`, `key` must be 64 random bytes."""
        secret = _derive_key(key, salt) if salt else key
        self._aes = AESGCM(secret[:32])
        self._label_key = secret[32:]

    def compute_label(self, text: str) -> bytes:
        """Return a keyed hash of `text`, for row lookups that do not reveal `text`."""
        return hmac.digest(self._label_key, text.encode(errors="surrogatepass"), "sha256")[:16]

    def encrypt(self, data: bytes, label: bytes) -> bytes:
        """Return a nonce followed by the encrypted `data`. `label` is the associated data."""
        nonce = os.urandom(12)
        return nonce + self._aes.encrypt(nonce, data, label)

    def decrypt(self, ciphertext: bytes, label: bytes) -> bytes:
        """Decrypt `ciphertext`. Raise StoreError if it or `label` fails authentication."""
        try:
            return self._aes.decrypt(ciphertext[:12], ciphertext[12:], label)
        except (InvalidTag, ValueError):
            raise StoreError("A row of the store is damaged, or was changed.") from None
