"""The features that each kind of server supports, loaded from `presets.toml`."""

import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, Literal

Api = Literal["chat", "responses"]
TypedOutput = Literal["schema", "json", "prompt"]


@dataclass(frozen=True)
class Preset:
    """One table of `presets.toml`. The defaults describe full Chat Completions support.

    Args:
        name: The table's name, which is the value of `preset=`.
        url: The default `base_url`.
        url_variable: The environment variable that overrides `url`.
        path: The path to append to a `base_url` that has none.
        hosts: Patterns of the provider's own hosts, which imply the preset and receive the key.
        key_variable: The environment variable that holds the API key.
        needs_key: Whether a call to those hosts with no key raises before it is sent.
        api: The API to use by default.
        responses: Whether the server has the Responses API.
        tools_need_responses: A regular expression for models whose tool calls need that API.
        typed_output: The strongest supported way to request JSON.
        json_mode: Whether `json_object` is accepted.
        strict_only: Whether only strict schemas are accepted.
        schema_omit: JSON Schema keywords that the server rejects.
        schema_formats: The string formats that strict mode accepts.
        recursive_schemas: Whether a schema may refer to itself.
        native_tools: Whether the `tools` field is supported.
        forced_tools: Whether `tool_choice` can force a call.
        max_tokens_field: The request field for the output limit.
        omit: Request fields that the server rejects.
        fields: Request fields to add to every request.
        usage: A description of how the server reports usage.
        docs: The address of the provider's documentation.
    """

    name: str = ""
    url: str | None = None
    url_variable: str | None = None
    path: str = ""
    hosts: list[str] = field(default_factory=list)
    key_variable: str | None = None
    needs_key: bool = False
    api: Api = "chat"
    responses: bool = False
    tools_need_responses: str | None = None
    typed_output: TypedOutput = "schema"
    json_mode: bool = True
    strict_only: bool = False
    schema_omit: list[str] = field(default_factory=list)
    schema_formats: list[str] = field(default_factory=list)  # if empty, any schema is accepted
    recursive_schemas: bool = True
    native_tools: bool = True
    forced_tools: bool = True
    max_tokens_field: str = "max_tokens"
    omit: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    usage: str = ""
    docs: str = ""

    def matches_host(self, host: str) -> bool:
        """Return whether `host` belongs to this provider."""
        return any(fnmatch(host, pattern) for pattern in self.hosts)


@cache
def load_presets() -> dict[str, Preset]:
    """Return all presets by name."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: Preset(name, **table) for name, table in tables.items()}


def get_preset(name: str) -> Preset:
    """Return the preset `name`, or raise ValueError if there is none."""
    if name not in load_presets():
        raise ValueError(f"There is no preset {name!r}. Choose from: {', '.join(load_presets())}.")
    return load_presets()[name]


def find_preset_for_host(host: str) -> Preset:
    """Return the preset of the provider at `host`, or the default preset."""
    return next(
        (preset for preset in load_presets().values() if preset.matches_host(host)), Preset()
    )
