"""Reading of rows from Parquet files and from Inspect's `.eval` archives."""

import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_BATCH_SIZE = 256  # rows
_HEADER_NAMES = ("header.json", "_journal/start.json")  # an unfinished eval has only the second
_MEMBER_ERRORS = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, ZstdError, zlib.error)


def read_parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location and the data of each row of the Parquet file `path`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ImportError(
            'Reading Parquet needs the `parquet` extra: in the checkout, pip install ".[parquet]"'
        ) from None
    row_count = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_BATCH_SIZE):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    row_count += 1
                    yield f"row {row_count}", row
    except (pyarrow.ArrowException, OSError) as error:
        yield f"row {row_count + 1}", ValueError(f"the Parquet file is damaged ({error}).")


def read_eval_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the name and the data of each sample in `path`, with the header's key "eval"."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        yield "ZIP directory", ValueError(f"the archive is damaged ({error}).")
        return
    with archive:
        names = dict.fromkeys(archive.namelist())  # a sample that was run again is stored twice
        header_name = next((name for name in _HEADER_NAMES if name in names), None)
        if header_name is None:
            yield "ZIP directory", ValueError("expected an Inspect log, which has a header.json.")
            return
        header = _read_member(archive, header_name)
        if not isinstance(header, dict):
            yield header_name, header
            return
        for name in names:
            if name.startswith("samples/") and name.endswith(".json"):
                sample = _read_member(archive, name)
                if isinstance(sample, dict):
                    sample["eval"] = header.get("eval")
                yield name, sample


def _read_member(archive: zipfile.ZipFile, name: str) -> Any:
    try:
        return json.loads(archive.read(name))
    except _MEMBER_ERRORS as error:
        return ValueError(f"the archive member is damaged ({error}).")
