"""Reuse of recorded rows whose variant or case is no longer in the comparison."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from agentlab.replay.recording import Recording, Row, RowKey

_MAX_CANDIDATES = 128  # per trial, so that many cases with one input take linear time
SampleId = tuple[datetime, str, int]  # equal for a row and for its adopted copies


def get_sample_id(row: Row) -> SampleId:
    """Return the id that `row` shares with its adopted copies."""
    return row.at, row.request, row.occurrence


@dataclass(eq=False)
class OrphanTrial:
    """The rows of one recorded trial, by the last two parts of their keys."""

    path: Path
    rows: dict[tuple[str, int], Row] = field(default_factory=dict)


@dataclass
class Orphans:
    """The pool that one comparison adopts from. Each sample goes to at most one trial."""

    claimed: set[SampleId] = field(default_factory=set)
    used: dict[Path, set[RowKey]] = field(default_factory=dict)  # the originals, which prune keeps
    servers: set[str] = field(default_factory=set)
    _trials: dict[tuple[str, int], list[OrphanTrial]] = field(default_factory=dict)

    def add_rows(self, recording: Recording, rows: Iterable[Row]) -> None:
        """Add `rows`, which belong to `recording`, as candidates."""
        groups: dict[tuple[str, int], dict[str, OrphanTrial]] = defaultdict(dict)
        for row in rows:
            if row.kind == "trial":
                continue
            content = row.case_digest or f"{recording.path.parent}/{row.case}"
            trial = groups[content, row.repeat].setdefault(row.case, OrphanTrial(recording.path))
            trial.rows[row.key[2:]] = row
        for key, trials in groups.items():
            self._trials.setdefault(key, []).extend(trials.values())
        self.servers |= recording.servers

    def sort_trials(self) -> None:
        """Order by start time, so that renamed variants get their own samples back in order."""
        for trials in self._trials.values():
            trials.sort(key=lambda trial: min(row.at for row in trial.rows.values()))

    def get_trials(self, path: Path, case: str, case_digest: str, repeat: int) -> list[OrphanTrial]:
        """Return the candidates for `case` and `repeat`, best first.

        `path` is the recording of the adopting trial, and `case_digest` the digest of its input.
        """
        if not self._trials:
            return []
        trials: list[OrphanTrial] = []
        # A format 1 row names neither its input nor its server, so it stays with its id and model.
        for content in (case_digest, f"{path.parent}/{case}"):
            pool = self._trials.get((content, repeat), [])
            candidates = [trial for trial in pool[:_MAX_CANDIDATES] if not self._is_claimed(trial)]
            pool[:_MAX_CANDIDATES] = candidates
            trials += candidates
        return sorted(trials, key=lambda trial: trial.path.name != path.name)

    def _is_claimed(self, trial: OrphanTrial) -> bool:
        return self.claimed.issuperset(map(get_sample_id, trial.rows.values()))

    def claim_row(self, trial: OrphanTrial, row: Row) -> None:
        """Mark `row` of `trial` as adopted, so that no other trial adopts it."""
        self.claimed.add(get_sample_id(row))
        self.used.setdefault(trial.path, set()).add(row.key)

    def reserve_trial(self, path: Path, case: str, case_digest: str, repeat: int) -> "Orphans":
        """Claim the best candidate of `get_trials`, and return it as a pool for a Dask worker."""
        for trial in self.get_trials(path, case, case_digest, repeat):
            if self.claimed.isdisjoint(map(get_sample_id, trial.rows.values())):
                for row in trial.rows.values():
                    self.claim_row(trial, row)
                return Orphans(servers=self.servers, _trials={(case_digest, repeat): [trial]})
        return Orphans()
