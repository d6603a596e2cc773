"""Resolution of a model's base URL, and of the credentials that may be sent to it."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from agentlab.models.presets import Preset, find_preset_for_host, get_preset

_OPERATION_PATH = re.compile(r"/(chat/completions|completions|responses)/?$")
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


@dataclass(frozen=True)
class Address:
    """A server's base `url`, API `key`, `preset` and additional HTTP `headers`."""

    url: str = field(repr=False)
    key: str = field(repr=False)
    preset: Preset = field(default_factory=Preset, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def host(self) -> str:
        """The host and port, without credentials."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def copy_without_secrets(self) -> "Address":
        """Return a copy without the key, headers, preset, URL credentials and query."""
        return Address(urlsplit(self.url)._replace(netloc=self.host, query="").geturl(), "")

    def build_url(self, path: str) -> str:
        """Return the base URL with `path` appended before its query."""
        parts = urlsplit(self.url)
        return parts._replace(path=parts.path.rstrip("/") + path).geturl()


def resolve_address(
    base_url: str | None,
    api_key: str | None,
    preset_name: str | None = None,
    headers: dict[str, str] | None = None,
) -> Address:
    """Return the address for `base_url`, `api_key`, `preset_name` and `headers`.

    Omitted values come from the preset and the environment. A key from the environment is sent only
    to its provider, or to the base URL that the environment sets.
    """
    default_preset = get_preset(preset_name or "openai")
    url_variable = default_preset.url_variable or (
        "OPENAI_BASE_URL" if default_preset.name == "openai" else ""
    )
    default_url = (os.environ.get(url_variable) or default_preset.url or "").rstrip("/")
    url = default_url if base_url is None else base_url.rstrip("/")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("base_url must be a full address, such as http://127.0.0.1:8000/v1.")
    preset = default_preset if preset_name else find_preset_for_host(parts.hostname)
    is_provider_url = parts.scheme == "https" and preset.matches_host(parts.hostname)
    if url == default_url:
        key_owner = default_preset
    elif is_provider_url:
        key_owner = preset
    else:
        key_owner = Preset()
    if api_key is None and key_owner.key_variable:
        api_key = os.environ.get(key_owner.key_variable)
    path = _OPERATION_PATH.sub("", parts.path) or preset.path
    if path != parts.path:
        url = parts._replace(path=path).geturl()
    environment_headers = _read_openai_headers() if key_owner.name == "openai" else {}
    return Address(url, (api_key or "").strip(), preset, environment_headers | (headers or {}))


def _read_openai_headers() -> dict[str, str]:
    """Return the headers that the OpenAI SDK reads from environment variables."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    custom = (line.split(":", 1) for line in lines if ":" in line)
    headers = {
        name: os.environ[variable_name]
        for name, variable_name in _OPENAI_HEADERS.items()
        if os.environ.get(variable_name)
    }
    return headers | {name.strip(): value.strip() for name, value in custom}
