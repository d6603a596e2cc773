"""The stored record type and the search result type of long-term memory."""

from dataclasses import dataclass
from datetime import datetime

from pydantic import AwareDatetime, BaseModel


class Record(BaseModel):
    """One write to the store. An `Index` is rebuilt by applying the records in order."""

    text: str
    at: AwareDatetime
    dated: bool = False  # the caller gave the time, so it is the same on every replay
    topic: str | None = None
    claim: str | None = None  # the normalized key of a stated preference
    conversation: str | None = None  # set while that preference is only an observation


@dataclass(frozen=True, slots=True)
class Memory:
    """A fact about a user: its `text`, its time `at`, and its `topic` if it has one."""

    text: str
    at: datetime
    topic: str | None
    number: int  # its position among the user's memories

    def __str__(self) -> str:
        return self.text
