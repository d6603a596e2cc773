"""Read case fields from a file or DataFrame, with the location of each record for errors."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from agentlab.cases.readers import delimited, records, table
from agentlab.cases.readers.columns import ColumnMapping, Columns
from agentlab.cases.readers.limits import LocatedRecord, read_text

__all__ = ["Columns", "read_records"]
_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".json", ".jsonl", ".ndjson", ".yaml", ".yml")


def read_records(
    source: Any, fields: Collection[str], columns: Columns, sheet: str | None, decimal: str | None
) -> list[LocatedRecord]:
    mapping = ColumnMapping(fields, columns)
    suffix = source.suffix.lower() if isinstance(source, Path) else None
    if suffix is not None and suffix not in _SUFFIXES:
        advice = " Save it as .xlsx." if suffix in (".xls", ".xlsb", ".ods", ".numbers") else ""
        raise ValueError(f"cases are read from {', '.join(_SUFFIXES)} files.{advice}")
    if suffix in (".xlsx", ".xlsm"):
        from agentlab.cases.readers.excel import read_sheet

        return table.extract_fields(read_sheet(source, sheet, mapping), mapping, decimal)
    if sheet is not None:
        raise ValueError("only an Excel file has sheets.")
    if suffix is None:
        return table.extract_fields(table.from_frame(source), mapping, decimal)
    text = read_text(source)
    if suffix in (".csv", ".tsv"):
        return table.extract_fields(delimited.read_table(text, suffix, mapping), mapping, decimal)
    if suffix in (".yaml", ".yml"):
        from agentlab.cases.readers.yaml_text import read_yaml

        return records.read_document(read_yaml(text), mapping)
    return records.read_json(text, mapping)
