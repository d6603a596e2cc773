"""The recording files of one comparison: their locations, and a cursor for each trial."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

from agentlab.captures import DigestCache, digest_captures
from agentlab.cases.case import Case
from agentlab.errors import RecordingError
from agentlab.files import write_atomic
from agentlab.models.model import Model
from agentlab.plain import compute_digest, digest_value
from agentlab.replay.adoption import Orphans, get_sample_id
from agentlab.replay.cursor import Mode, RecordingCursor
from agentlab.replay.recording import OVERLAY_SUFFIX, Recording, Row
from agentlab.results.data import Trial
from agentlab.statuses import INFRASTRUCTURE
from agentlab.study.cli_overrides import StudyConfig
from agentlab.study.fork import Edit, ForkCursor

Role = tuple[str, str]  # a variant's name, and "variant", "judge", "user" or "setup"
SETUP_ROLE = ("(shared)", "setup")
PRIVATE_DIRECTORY = Path(".agentlab")


class Recordings:
    """The recordings of one comparison, by role.

    Args:
        setup: The comparison's variants, cases, model and recording directories.
        mode: The mode of every cursor.
        role_models: The models of the "judge" and the simulated "user", if the comparison has
            them. Each has recordings of its own.
        edit: The change to apply, if the comparison is a fork.
        world: The world or its factory, whose captured values are digested with each variant.
    """

    def __init__(
        self,
        setup: StudyConfig,
        mode: Mode,
        role_models: dict[str, Model],
        edit: Edit | None,
        world: object = None,
    ) -> None:
        self.setup = setup
        self.mode = mode
        self.role_models = role_models
        self.edit = edit
        self.files: dict[Role, Recording] = {}
        self.cursor_factory: Callable[..., RecordingCursor] = RecordingCursor
        for name in setup.variants:
            for role in ("variant", *role_models):
                self.get_recording((name, role))
        self.digest_cache: DigestCache = {}
        self.case_digests = {case.id: digest_value(case.input) for case in setup.cases}
        self._captures = {
            name: digest_captures((variant, world), cache=self.digest_cache)
            for name, variant in setup.variants.items()
        }
        self._comparison_id = uuid4().hex
        self.orphans: dict[Role, Orphans] = {}
        if mode != "fresh":
            self.orphans = dict.fromkeys(self.files, self._collect_orphans())

    def create_cursor(self, role: Role, case: Case | str, repeat: int) -> RecordingCursor:
        """Return the cursor for `role`, `case` and `repeat`. A setup passes its name as `case`."""
        case_id = case if isinstance(case, str) else case.id
        # The same on every worker, so that a restarted trial repeats its idempotency keys.
        identity = f"{self._comparison_id}/{role}/{case_id}/{repeat}"
        arguments = (self.get_recording(role), self.mode, case_id, repeat, identity)
        if self.edit and role[1] == "variant":
            cursor: RecordingCursor = ForkCursor(*arguments, edit=self.edit)
        else:
            cursor = self.cursor_factory(*arguments)
        cursor.case_digest = case if isinstance(case, str) else self.case_digests[case_id]
        cursor.captures = self._captures.get(role[0], "")
        cursor.orphans = self.orphans.get(role)
        cursor.digest_code = partial(digest_captures, mutated={}, cache=self.digest_cache)
        return cursor

    def get_recording(self, role: Role) -> Recording:
        """Return the recording of `role`, which is read on first use."""
        if role not in self.files:
            name, kind = role
            if kind in self.role_models:
                recording = self._open_recording(self.role_models[kind], f"{name}.{kind}")
            else:
                recording = self._open_recording(self.setup.model, name)
            self.files[role] = recording
            if self.mode == "fresh":
                recording.defer_replacements()
            elif role == SETUP_ROLE:
                orphans = Orphans()
                self.orphans[role] = orphans
                orphans.add_rows(recording, (r for r in recording.rows.values() if r.case_digest))
                self._add_other_files(orphans, [recording], include_siblings=False)
                recording.adopted_from = orphans.used
        return self.files[role]

    def _has_owner(self, row: Row) -> bool:
        """Whether the case that `row` was recorded for is in this comparison."""
        return row.case in self.case_digests and row.case_digest in (
            "",
            self.case_digests[row.case],
        )

    def _collect_orphans(self) -> Orphans:
        orphans = Orphans()
        owned: list[tuple[Recording, Row]] = []
        is_any_missing = False
        for recording in self.files.values():
            rows = [row for row in recording.rows.values() if self._has_owner(row)]
            owned += ((recording, row) for row in rows)
            is_any_missing |= len({row.case for row in rows}) < len(self.case_digests)
            if len(rows) < len(recording.rows):
                unowned = (row for row in recording.rows.values() if not self._has_owner(row))
                orphans.add_rows(recording, unowned)
            recording.adopted_from = orphans.used
        for recording, row in sorted(owned, key=lambda pair: pair[1].adopted):
            sample_id = get_sample_id(row)
            if row.adopted and sample_id in orphans.claimed and self.mode == "record":
                del recording.rows[row.key]  # The original owner is back, so record a new sample.
            orphans.claimed.add(sample_id)
        if is_any_missing:
            self._add_other_files(orphans, list(self.files.values()), include_siblings=True)
        orphans.sort_trials()
        return orphans

    def _add_other_files(
        self, orphans: Orphans, recordings: list[Recording], include_siblings: bool
    ) -> None:
        """Add the same variants under other models, and with `include_siblings` other variants."""
        paths: set[Path] = set()
        own_paths: set[Path] = set()
        for recording in recordings:
            directory = recording.path.parent
            stem = recording.path.name.removesuffix(OVERLAY_SUFFIX).removesuffix(".jsonl")
            for name in (f"{stem}.jsonl", stem + OVERLAY_SUFFIX):
                own_paths.add(directory / name)
                if self.setup.recording:
                    paths.update(directory.parent.glob(f"*/{name}"))
                else:  # the private directory has one more level, for the server
                    paths.update(directory.parent.parent.glob(f"*/*/{name}"))
        if include_siblings:
            for directory in {path.parent for path in own_paths}:
                paths.update(directory.glob("*.jsonl"))
        for path in sorted(paths - own_paths):
            with suppress(RecordingError):  # another study's damaged file must not stop this one
                other = Recording(path)
                if not str(other.header.get("variant")).endswith(".fork"):
                    orphans.add_rows(other, other.rows.values())

    def _open_recording(self, model: Model, name: str) -> Recording:
        directory = (self.setup.recording or _create_private_directory(model, self.mode)).absolute()
        recording = Recording.open_variant(directory, model.name, name)
        if self.setup.shipped:
            recording.rows = (
                Recording.open_variant(self.setup.shipped, model.name, name).rows | recording.rows
            )
        if self.edit:  # A fork has a separate file, so the study's file is unchanged.
            rows = recording.rows
            recording = Recording.open_variant(directory, model.name, f"{name}.fork")
            if self.setup.shipped:
                rows = (
                    Recording.open_variant(self.setup.shipped, model.name, f"{name}.fork").rows
                    | rows
                )
            recording.rows |= rows
        return recording

    def close(self, trials: list[Trial], is_complete: bool) -> None:
        """Write every file. `is_complete` is whether all planned `trials` finished."""
        with ExitStack() as closing:
            for (name, _), recording in self.files.items():
                closing.callback(recording.close)
                # Later calls depend on earlier replies, so a partial run replaces nothing.
                if self.mode == "fresh" and is_complete:
                    excluded = (t for t in trials if t.status in INFRASTRUCTURE)
                    failed = {(t.case, t.repeat) for t in excluded if t.variant == name}
                    recording.commit_replacements(failed)


def _create_private_directory(model: Model, mode: Mode) -> Path:
    ignore = PRIVATE_DIRECTORY / ".gitignore"
    if mode != "replay" and not ignore.exists():
        try:
            PRIVATE_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
            write_atomic(ignore, [b"*\n"])
        except OSError as error:
            raise RecordingError(
                f"Cannot record here ({error}). Pass recording=DIRECTORY."
            ) from None
    # Two servers can give different models the same name.
    return PRIVATE_DIRECTORY / "recordings" / compute_digest(model.origin, 8)
