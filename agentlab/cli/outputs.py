"""The files that commands write, and the checks that protect every other file."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from agentlab.api import Results
from agentlab.files import write_atomic

# Each file that `run` writes under --out, with a pattern that every version of it matches.
REPORT_PATTERNS = {
    "results.json": rb'\A\s*\{\s*"format":\s*\d+,\s*"model"',
    "trials.csv": rb"\A(?=[^\n]*\bvariant\b)(?=[^\n]*\bcase\b)[^\n]*\brepeat\b",
    "report.html": rb"agentlab",
}
_SUMMARY_HEADING = b"## agentlab check"
_SECTION_START = b"\n<!-- agentlab check -->\n"
_SECTION_END = b"\n<!-- end of agentlab check -->\n"
_WIDGET = "application/vnd.jupyter.widget-view+json"
_TEXT_SUFFIXES = ("", ".md", ".markdown", ".txt")


def require_distinct_paths(inputs: dict[str, Path | None], outputs: dict[str, Path]) -> None:
    """Raise ValueError if an output is also an input or another output. Keys are option names."""
    previous = {name: path for name, path in inputs.items() if path}
    for name, path in outputs.items():
        for other_name, other_path in previous.items():
            if _is_same_file(path, other_path):
                raise ValueError(
                    f"{name} would overwrite {other_name}: both are {path}. Use different paths."
                )
        previous[name] = path


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def is_results_file(path: Path) -> bool:
    """Return whether `path` is a file that `Results.save` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search(REPORT_PATTERNS["results.json"], file.read(256)))


def require_replaceable_reports(
    output_directory: Path, names: Iterable[str] = tuple(REPORT_PATTERNS)
) -> None:
    """Raise ValueError if a report in `names` would replace a file that agentlab did not write."""
    for name in names:
        path = output_directory / name
        if _has_content(path) and not re.search(REPORT_PATTERNS[name], path.read_bytes()):
            raise ValueError(f"{path} was not written by agentlab. Move it, or use another --out.")


def require_replaceable_baseline(path: Path) -> None:
    """Raise ValueError unless `path` is missing, empty or a baseline."""
    if not _has_content(path):
        return
    remedy = "--update replaces only a baseline. Delete the file, or use another --baseline."
    try:
        results = Results.load(path)
    except ValueError as error:
        raise ValueError(f"{error} {remedy}") from None
    has_inputs = any(case.input is not None for case in results.cases)
    if has_inputs or any(trial.output is not None for trial in results.runs):
        raise ValueError(f"{path} holds full results, with inputs and outputs. {remedy}")


def remove_summary(path: Path) -> None:
    """Remove the summary of an earlier check from `path`, and keep any other text."""
    if not _has_content(path):
        return
    content = path.read_bytes()
    before, start, remainder = content.partition(_SECTION_START)
    _, end, after = remainder.partition(_SECTION_END)
    if start and end:
        write_atomic(path.resolve(), [before, after])
    elif content.startswith(_SUMMARY_HEADING):
        path.resolve().unlink()
    elif path.suffix.lower() not in _TEXT_SUFFIXES or b"\0" in content:
        raise ValueError(f"{path} exists and is not a Markdown file. Use another --markdown.")


def write_summary(path: Path, markdown: str) -> None:
    """Write `markdown` to `path`, after any text that `remove_summary` kept."""
    if _has_content(path):
        chunks = [path.read_bytes(), _SECTION_START, markdown.encode(), _SECTION_END]
        write_atomic(path.resolve(), chunks)
    elif path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(markdown.encode())
    else:
        write_atomic(path.resolve(), [markdown.encode()])


def copy_cell_outputs(executed_cells: Iterable[Any], current_cells: Iterable[Any]) -> None:
    """Copy outputs to the code cells in `current_cells` whose source was executed."""
    cells_by_source: defaultdict[str, deque[Any]] = defaultdict(deque)
    for cell in executed_cells:
        if cell.cell_type == "code":
            cells_by_source[cell.source].append(cell)
    for cell in current_cells:
        if cell.cell_type == "code" and cells_by_source[cell.source]:
            executed = cells_by_source[cell.source].popleft()
            # A widget is lost with its kernel. Its snapshot is the next output.
            cell.outputs = [o for o in executed.outputs if list(o.get("data", ())) != [_WIDGET]]
            cell.execution_count = executed.execution_count
