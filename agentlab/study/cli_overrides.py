"""How the command line changes a notebook's comparisons, from inside its kernel."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from agentlab.cases.case import Case, load_cases
from agentlab.models.model import Model, validate_request_fields
from agentlab.models.pricing import ListedPrice
from agentlab.plain import compute_digest
from agentlab.replay.recording import Recording, RowKey, to_file_name
from agentlab.results.data import select_names
from agentlab.run.execution import Variant


class UsedRows(BaseModel):
    """The keys that a notebook used, by file."""

    own: dict[Path, set[RowKey]] = {}  # in the files of the variants that it ran
    adopted: dict[Path, set[RowKey]] = {}  # the originals of the rows that it adopted


class CliOptions(BaseModel):
    """The options of `agentlab run` and `agentlab check` that change a comparison."""

    out: Path | None = None
    model: str | None = None
    base_url: str | None = None
    preset: str | None = None
    api_key_env: str | None = None
    settings: dict[str, Any] = {}
    mode: str | None = None
    cases: Path | None = None
    columns: dict[str, str | list[str] | None] = {}
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    variants: list[str] = []
    used_rows: Path | None = None

    @property
    def changes_model(self) -> bool:
        return bool(self.model or self.base_url or self.preset or self.settings or self.api_key_env)

    def read_cases(self) -> list[Case]:
        if self.cases is None:
            return []
        return load_cases(self.cases, self.columns, sheet=self.sheet, decimal=self.decimal)


@dataclass(frozen=True)
class StudyConfig:
    """The arguments of `compare` that the command line can override."""

    variants: dict[str, Variant]
    cases: list[Case]
    model: Model
    recording: Path | None
    mode: str
    shipped: Path | None = None  # a recording that is read but never written
    out: Path | None = None


@dataclass
class _CommandState:
    """The state of the CLI command that started this kernel. Elsewhere it keeps its defaults."""

    options: CliOptions = field(default_factory=CliOptions)
    main_is_next: bool = False
    reported: bool = False
    used: UsedRows = field(default_factory=UsedRows)


_command = _CommandState()


def begin(options: str, main_is_next: bool) -> None:
    """Set the command's JSON `options`. `main_is_next`: they apply to the next comparison."""
    _command.options = CliOptions.model_validate_json(options)
    _command.main_is_next = main_is_next


def expect_main() -> None:
    """Apply the command's options to the next comparison."""
    _command.main_is_next = True


def end() -> None:
    """Write the log of used rows, and raise if no comparison wrote a report."""
    if log := _command.options.used_rows:
        log.write_text(_command.used.model_dump_json(), encoding="utf-8")
    if _command.options.out and not _command.reported:
        raise ValueError("no comparison ran, so there is nothing to report. Call compare in it.")


def apply_cli_overrides(setup: StudyConfig) -> StudyConfig:
    """Return `setup` with the options of the CLI command, if one started this kernel."""
    options = _command.options
    is_main = _command.main_is_next
    _command.main_is_next = False
    if is_main:
        setup = _apply_options(setup, options)
    if options.out and (options.changes_model or options.cases) and (is_main or setup.recording):
        # Another server may give the same name to another model.
        shipped = None if is_main and (options.base_url or options.preset) else setup.recording
        setup = replace(
            setup,
            recording=_get_recording_directory(options.out / "recordings", setup),
            shipped=shipped,
        )
    return setup


def _get_recording_directory(parent: Path, setup: StudyConfig) -> Path:
    """Return the server's directory in `parent`. A replay uses the only one that exists."""
    own = parent / compute_digest(setup.model.origin, 8)
    others = [found.parent for found in parent.glob(f"*/{to_file_name(setup.model.name)}")]
    return others[0] if setup.mode == "replay" and len(others) == 1 else own


def _apply_options(setup: StudyConfig, options: CliOptions) -> StudyConfig:
    names = select_names(options.variants or None, list(setup.variants), "variant")
    return replace(
        setup,
        variants={name: setup.variants[name] for name in names},
        cases=options.read_cases() or setup.cases,
        model=_override_model(setup.model, options) if options.changes_model else setup.model,
        mode=options.mode or setup.mode,
        out=options.out,
    )


def _override_model(original: Model, options: CliOptions) -> Model:
    key = os.environ[options.api_key_env] if options.api_key_env else None
    if not options.model and original.weights and (options.base_url or options.preset):
        raise ValueError("--base-url and --preset need --model, the name that the endpoint knows.")
    model = original.apply_overrides(options.model, options.base_url, key, options.preset)
    model.settings = model.settings | validate_request_fields(options.settings)
    # A model with no price of its own is priced as the notebook's is, and labelled so.
    if model.pricing is None and isinstance(original.price, ListedPrice):
        model.price = original.price
    return model


def mark_reported() -> None:
    """Note that the main comparison has written its output files."""
    _command.reported = True


def finish_comparison(setup: StudyConfig, recordings: Iterable[Recording]) -> None:
    """Note which rows of `recordings` were used, for `agentlab prune`."""
    if _command.options.used_rows and setup.recording:
        for recording in recordings:
            for file in filter(None, (recording, recording.base)):
                _command.used.own.setdefault(file.path.resolve(), set()).update(recording.used)
            for path, keys in recording.adopted_from.items():
                _command.used.adopted.setdefault(path.resolve(), set()).update(keys)
