"""Removal of the recorded rows that a replay of the given notebooks does not use."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from agentlab.cli.notebook import NotebookSkipped, execute_notebook
from agentlab.replay.recording import Recording, RowKey
from agentlab.study.cli_overrides import CliOptions, UsedRows
from agentlab.study.recordings import SETUP_ROLE


def prune_recordings(notebooks: list[Path], check: bool) -> dict[Path, int]:
    """Replay `notebooks`, and return the unused row count of each recording that they opened.

    The rows are removed unless `check` is true.
    """
    used: defaultdict[Path, set[RowKey]] = defaultdict(set)
    adopted: defaultdict[Path, set[RowKey]] = defaultdict(set)
    for notebook in notebooks:
        with TemporaryDirectory() as temporary_directory:
            log_path = Path(temporary_directory) / "used.json"
            try:
                execute_notebook(notebook, CliOptions(mode="replay", used_rows=log_path))
            except NotebookSkipped as error:
                if not check:  # it may share a recording with the others
                    raise NotebookSkipped(f"{error} Nothing was removed.") from None
                print(error)
                continue
            rows = UsedRows.model_validate_json(log_path.read_bytes())
        for path, keys in rows.own.items():
            used[path] |= keys
        for path, keys in rows.adopted.items():
            adopted[path] |= keys
    other_notebooks = _read_other_notebooks(notebooks)
    unused = {}
    for path in sorted(used):
        recording = Recording(path)
        stale = _find_stale_keys(recording, used[path] | adopted[path])
        if not stale:
            continue
        is_setup = recording.header.get("variant") == SETUP_ROLE[0]
        if is_setup and not used.keys() >= set(path.parent.glob("*.jsonl")):
            continue  # a variant that was not run may need these setups
        if other := _find_other_user(recording, other_notebooks):
            print(f"Kept {path}: {other} may use it. Pass both notebooks to prune it.")
            continue
        unused[path] = len(stale)
        if not check:
            recording.remove(stale)
    return unused


def _find_stale_keys(recording: Recording, used: set[RowKey]) -> set[RowKey]:
    """Return the unused keys, except in trials that hold replies of a server that was not used."""
    rows = recording.rows
    servers = {rows[key].source for key in used & rows.keys()} | {""}
    if not servers & recording.servers and len(recording.servers) == 1:
        servers |= recording.servers
    foreign = [row for row in rows.values() if row.kind == "model" and row.source not in servers]
    foreign_trials = {row.key[:2] for row in foreign}
    return {key for key in rows.keys() - used if key[:2] not in foreign_trials}


def _read_other_notebooks(notebooks: list[Path]) -> dict[Path, str]:
    """Return the code of each notebook in or below the directories of `notebooks`, except those."""
    given = {notebook.resolve() for notebook in notebooks}
    sources = {}
    for directory in {notebook.parent for notebook in given}:
        for path in set(directory.rglob("*.ipynb")) - given:
            if any(part.startswith(".") for part in path.relative_to(directory).parts):
                continue
            with suppress(OSError, ValueError, KeyError, TypeError):
                cells = json.loads(path.read_bytes())["cells"]
                code_cells = [cell for cell in cells if cell["cell_type"] == "code"]
                sources[path] = "\n".join("".join(cell["source"]) for cell in code_cells)
    return sources


def _find_other_user(recording: Recording, notebooks: dict[Path, str]) -> Path | None:
    """Return a notebook whose code names both the directory and the variant of `recording`."""
    variant = str(recording.header.get("variant"))
    names = [recording.path.parent.parent.name, *re.findall(r"\w+", variant)[:1]]
    for path, code in sorted(notebooks.items()):
        if all(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code) for name in names):
            return path
    return None
