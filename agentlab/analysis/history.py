"""A table of the results that are saved in a directory."""

import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentlab.results.analysis import ResultsAnalysis

if TYPE_CHECKING:
    import pandas as pd

_COLUMN_TYPES = {
    "time": "datetime64[us, UTC]",
    "file": "str",
    "variant": "str",
    "model": "str",
    "commit": "str",
    "cases": "int64",
    "completion": "float64",
    "completion_low": "float64",
    "completion_high": "float64",
    "tokens": "float64",
    "cost": "float64",
    "latency_mean": "float64",
    "excluded": "int64",
    "partial": "bool",
    "cases_digest": "str",
    "grader_digest": "str",
    "time_source": "str",
}
_DIGEST_BY_FLAG = {"cases_changed": "cases_digest", "graders_changed": "grader_digest"}


def load_history(directory: str | PathLike[str]) -> "pd.DataFrame":
    """Return a row per saved Results file and variant in `directory`, in time order.

    Every .json file is read, also in subdirectories that are not hidden. A file that cannot be
    read is named in a warning and in `attrs["skipped"]`. `cases_changed` and `graders_changed`
    compare a row with the variant's last known digest, and are NA if a digest is unknown.
    """
    import pandas as pd

    directory = Path(directory).expanduser()
    if not directory.is_dir():
        error_type = NotADirectoryError if directory.exists() else FileNotFoundError
        raise error_type(f"Expected a directory of saved results; got {str(directory)!r}.")
    rows = []
    skipped = {}
    for path in _find_files(directory):
        name = path.relative_to(directory).as_posix()
        try:
            rows += _read_rows(path, name)
        except (OSError, ValueError, LookupError, RecursionError) as error:
            skipped[name] = str(error)
            warnings.warn(f"load_history skipped {name}: {error}", stacklevel=2)
    columns = dict.fromkeys([*_COLUMN_TYPES, *(name for row in rows for name in row)])
    history = pd.DataFrame(
        {
            name: pd.Series([row.get(name) for row in rows], dtype=_COLUMN_TYPES.get(name, float))
            for name in columns
        }
    )
    history = history.sort_values("time", kind="stable", ignore_index=True)
    history = history.assign(**find_changes(history))
    history.attrs["skipped"] = skipped
    return history


def find_changes(history: "pd.DataFrame") -> "dict[str, pd.Series[Any]]":
    """Return the columns `cases_changed` and `graders_changed` for the rows of `history`."""
    flags = {}
    variants = history["variant"]
    for flag, column in _DIGEST_BY_FLAG.items():
        digests = history[column]
        previous = digests.groupby(variants).ffill().groupby(variants).shift()
        is_changed = (digests != previous).astype("boolean").mask(digests.isna() | previous.isna())
        flags[flag] = is_changed.where(variants.duplicated(), False)
    return flags


def _find_files(directory: Path) -> Iterator[Path]:
    """Yield the JSON files of `directory`, oldest first, which orders those of equal `time`."""
    paths = [
        path
        for path in directory.rglob("*.json")
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    yield from sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path))


def _read_rows(path: Path, file_name: str) -> list[dict[str, Any]]:
    results = ResultsAnalysis.load(path)
    time, time_source = _find_time(results, path)
    shared_fields = {
        "time": time,
        "file": file_name,
        "model": results.model,
        "commit": results.git_commit,
        "partial": bool(results.incomplete),
        "cases_digest": results.cases_digest,
        "grader_digest": results.grader_digest,
        "time_source": time_source,
    }
    summary = results.summary()
    columns = [name for name in summary if name in _COLUMN_TYPES or str(name).startswith("score")]
    return [
        {"variant": variant, **shared_fields, **{str(name): value for name, value in row.items()}}
        for variant, row in summary[columns].astype(float).to_dict("index").items()
    ]


def _find_time(results: ResultsAnalysis, path: Path) -> tuple[datetime, str]:
    """Return the time of `results` and its source. A format 1 file stores no time of its own."""
    if results.created_at:
        return results.created_at, "study"
    # A checkout resets the modification time, so a call's timestamp is more reliable.
    if times := [call.at for trial in results.runs for call in trial.trace.calls if call.at]:
        return max(times), "last call"
    return datetime.fromtimestamp(path.stat().st_mtime, UTC), "file"
