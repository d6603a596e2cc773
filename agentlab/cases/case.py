"""The case model, and functions that load and validate cases."""

from collections import Counter
from operator import not_
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from agentlab.cases.readers import Columns, read_records
from agentlab.cases.readers.limits import LocatedError, LocatedRecord
from agentlab.garbage_collection import pause_garbage_collector
from agentlab.models.structured_output import format_validation_errors
from agentlab.plain import digest_value

if TYPE_CHECKING:
    import pandas as pd


class Step(BaseModel):
    """A tool call in a path. Arguments that are not listed may be anything."""

    model_config = ConfigDict(extra="forbid")

    tool: str
    arguments: dict[str, Any] = {}


class Case(BaseModel):
    """One input for every variant. With no `expected`, a trial passes by returning.

    Args:
        answers: The scripted answers to `run.human`: a list in order, or a dict by topic.
        paths: The acceptable sequences of tool calls. A step is a tool's name or a `Step`.
        detours: The maximum number of tool calls outside the path.
        endings: The statuses that can pass.
        user_turns: The user's messages after `input`, which `run.reply_to_user` returns in order.
        user_instructions: Private instructions for a model that writes those messages instead.
        max_turns: The most messages that such a simulated user sends, with `input`. Default: 20.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    input: Any
    expected: Any = None
    tags: list[str] = Field(default_factory=list)
    answers: list[Any] | dict[str, Any] = Field(default_factory=list)
    paths: list[list[str | Step]] = Field(default_factory=list)
    detours: NonNegativeInt | None = None
    endings: list[str] = Field(default_factory=lambda: ["ok"], min_length=1)
    # These are omitted while empty, so that the data and digests of other cases do not change.
    user_turns: list[str | dict[str, Any] | list[Any]] = Field(
        default_factory=list, exclude_if=not_
    )
    user_instructions: str | None = Field(default=None, exclude_if=not_)
    max_turns: PositiveInt | None = Field(default=None, exclude_if=not_)

    @model_validator(mode="after")
    def _validate_user(self) -> Self:
        if self.user_turns and self.user_instructions:
            raise ValueError("Give user_turns or user_instructions, not both")
        if self.max_turns and not self.user_instructions:
            raise ValueError("max_turns limits a simulated user, so it needs user_instructions")
        for text in (*self.user_turns, self.user_instructions):
            if isinstance(text, str) and not text.strip():
                raise ValueError("user_turns and user_instructions cannot hold blank text")
        return self

    def digest_content(self) -> str:
        """Return a digest of every field that affects a trial, which excludes `id` and `tags`."""
        fields = (self.input, self.expected, self.answers, self.paths, self.detours, self.endings)
        user_fields = (self.user_turns, self.user_instructions, self.max_turns)
        return digest_value((*fields, *user_fields) if any(user_fields) else fields)


@pause_garbage_collector()
def load_cases(
    source: "str | PathLike[str] | pd.DataFrame",
    columns: Columns | None = None,
    *,
    sheet: str | None = None,
    decimal: Literal[".", ","] | None = None,
) -> list[Case]:
    """Load cases from a CSV, TSV, Excel, JSON, JSON Lines or YAML file, or from a DataFrame.

    Args:
        source: The path of the file, or the DataFrame.
        columns: The column of each field whose name differs from the column's, such as
            `{"input": "Question"}`. A list of columns gives a dict, and None leaves a field out.
        sheet: The name of the worksheet, if several contain cases.
        decimal: The decimal mark of a table's expected numbers, if any has a comma.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is '.' or ',', not {decimal!r}.")
    if not (isinstance(source, str | PathLike) or _is_frame(source)):
        raise TypeError(f"load_cases takes a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    try:
        return _build_cases(
            read_records(path or source, Case.model_fields, columns or {}, sheet, decimal)
        )
    except ValueError as error:
        separator = "," if isinstance(error, LocatedError) else ":"
        raise ValueError(f"{path or 'The DataFrame'}{separator} {error}") from None


def _is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 2


def _build_cases(records: list[LocatedRecord]) -> list[Case]:
    needs_ids = not any("id" in fields for _, fields in records)
    cases = []
    locations: dict[str, list[str]] = {}
    for number, (location, fields) in enumerate(records, 1):
        if needs_ids:
            fields = {"id": str(number), **fields}
        try:
            cases.append(Case.model_validate(fields))
        except ValidationError as error:
            field_list = f"A case has the fields {', '.join(Case.model_fields)}."
            raise LocatedError(
                location, f"{format_validation_errors(error.errors())}. {field_list}"
            ) from None
        locations.setdefault(cases[-1].id, []).append(location)
    for case_id, duplicates in locations.items():
        if len(duplicates) > 1:
            cause = (
                f"the id {case_id!r} is used by {len(duplicates)} cases, first at {duplicates[0]}."
            )
            raise LocatedError(duplicates[1], f"{cause} Each needs its own.")
    if not cases:
        raise ValueError("There are no cases.")
    return cases


def validate_cases(cases: Any) -> list[Case]:
    """Convert `cases`, an iterable or a DataFrame, to a non-empty list with unique ids."""
    if _is_frame(cases):
        return load_cases(cases)
    if isinstance(cases, str | Path):
        raise TypeError("Pass a list of cases, such as load_cases(path), not the path.")
    valid_cases = [Case.model_validate(case) for case in cases]
    if not valid_cases:
        raise ValueError("There are no cases.")
    for case_id, count in Counter(case.id for case in valid_cases).items():
        if count > 1:
            raise ValueError(f"The id {case_id!r} is used by {count} cases. Each needs its own.")
    return valid_cases
