"""Typed, versioned state for the current task."""

from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel, ValidationError

from agentlab.memory.trial_local import TrialLocal
from agentlab.memory.validation import validate_update
from agentlab.models.structured_output import format_validation_errors
from agentlab.plain import to_text

S = TypeVar("S", bound=BaseModel)


class Working(Generic[S]):
    """The versions of a pydantic model, from `state` on. A `with` block drops them on exit."""

    def __init__(self, state: S) -> None:
        if not isinstance(state, BaseModel):
            raise TypeError(f"Working takes an instance of a pydantic model, not {state!r}.")
        self._versions = TrialLocal[tuple[S, ...]]((state.model_copy(deep=True),))

    @property
    def history(self) -> list[S]:
        """Copies of all versions, oldest first."""
        return [state.model_copy(deep=True) for state in self._get_versions()]

    @property
    def state(self) -> S:
        """A copy of the latest version. Only `update` changes the stored state."""
        return self._get_versions()[-1].model_copy(deep=True)

    @property
    def version(self) -> int:
        """The version number, which starts at 1 and increases with each update."""
        return len(self._get_versions())

    def update(self, /, **changes: Any) -> S:
        """Validate the fields in `changes`, then the model. If either fails, nothing changes."""
        with self._versions.lock:
            state = self.state
            name = type(state).__name__
            if unknown := changes.keys() - type(state).model_fields.keys():
                raise ValueError(f"{name} has no field {', '.join(sorted(unknown))}.")
            try:
                state = validate_update(state, changes)
            except ValidationError as error:
                raise ValueError(
                    f"Not a valid {name}. {format_validation_errors(error.errors())}"
                ) from None
            self._versions.set((*self._get_versions(), state.model_copy(deep=True)))
        return state

    def render(self) -> str:
        """Return a `name: value` line for each non-empty field."""
        fields = self._get_versions()[-1].model_dump(mode="json", exclude_none=True)
        return "\n".join(
            f"{name}: {' '.join(to_text(value).splitlines())}"
            for name, value in fields.items()
            if value not in ("", [], {})
        )

    def drop(self) -> None:
        """Discard all versions. Any later access raises ValueError."""
        with self._versions.lock:
            self._versions.set(())

    def _get_versions(self) -> tuple[S, ...]:
        if not (versions := self._versions.get()):
            raise ValueError("This working memory was dropped when its task ended.")
        return versions

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.drop()
