"""A widget that labels trials pass or fail, blind to the variant and the judge's verdict."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets
from markupsafe import Markup

from agentlab.analysis.judges.content import (
    STALE,
    digest_content,
    extract_content,
    get_trial_key,
    is_judged,
    match_labels,
)
from agentlab.analysis.judges.labels import read_labels, save_label
from agentlab.plain import compute_digest, to_text
from agentlab.results.data import ResultsData, Trial
from agentlab.views.formatting import format_plural
from agentlab.views.markup import render_styles, render_template, wrap_html
from agentlab.views.snapshot import SnapshotMixin

_MAX_TEXT_LENGTH = 200_000  # characters


class TrialLabeller(SnapshotMixin, anywidget.AnyWidget):
    """The widget of `label_trials`. The browser receives only `state`, which describes one trial.

    The browser sends an action with the `version` of the state that it displayed. An action for
    an earlier version is dropped, so clicks that queue behind a busy kernel label one trial.
    """

    _esm = str(render_template("labelling.js"))
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(
        self, results: ResultsData, path: Path, question: str, seed: int, show_tool_calls: bool
    ) -> None:
        self._results = results
        self._path = path
        self._question = question
        self._show_tool_calls = show_tool_calls
        self._cases = {case.id: case for case in results.cases}
        self._trials = [t for t in results.runs if is_judged(t, self._cases[t.case])]
        if not self._trials:
            raise ValueError("There are no trials to label: none reached the graders.")
        # A label on another case adds more information than one on another repeat.
        self._trials.sort(key=lambda t: (t.repeat, compute_digest([seed, t.variant, t.case])))
        self._load_labels()
        self._index = self._find_unlabelled_index()
        super().__init__()
        self.on_msg(self._handle_message)
        self._update_state()

    def __repr__(self) -> str:
        return f"Labelling {format_plural(len(self._trials), 'trial')} into {self._path.name}"

    def render_snapshot(self) -> Markup:
        """Return the number of trials and the name of the labels file."""
        hint = Markup('<p class="note">{}. Run this cell in JupyterLab to continue.</p>')
        return wrap_html(hint.format(repr(self)))

    def _load_labels(self) -> None:
        labels = read_labels(self._path, self._results.variants) if self._path.exists() else []
        match = match_labels(self._results, labels)
        self._labels = match.labels
        self._stale_count = list(match.ignored.values()).count(STALE)

    def _find_unlabelled_index(self) -> int:
        """Return the index of the first trial with no label, or else the trial count."""
        indexes = (n for n, t in enumerate(self._trials) if get_trial_key(t) not in self._labels)
        return next(indexes, len(self._trials))

    def _handle_message(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        action = message.get("action")
        if message.get("version") != self.state["version"] or action not in self.state["actions"]:
            return
        error_text = ""
        if action == "back":
            self._index -= 1
        elif action == "next":
            self._index += 1
        else:
            try:
                self._save_label(self._trials[self._index], action == "pass")
            except (OSError, ValueError) as error:
                error_text = f"The label was not saved. {error}"
        self._update_state(error_text)

    def _save_label(self, trial: Trial, passed: bool) -> None:
        digest = digest_content(trial, self._cases[trial.case])
        save_label(self._path, get_trial_key(trial), digest, passed)
        self._load_labels()
        self._index = self._find_unlabelled_index()

    def _build_rows(self, trial: Trial) -> list[tuple[str, Any]]:
        rows = []
        for heading, value in extract_content(trial, self._cases[trial.case]):
            if heading != "tool":
                rows.append((heading, value))
            elif self._show_tool_calls:
                call = f"{value['name']}({to_text(value['arguments'])})"
                rows.append((heading, f"{call}\n→ {to_text(value['result'])}"))
        return rows

    def _update_state(self, error_text: str = "") -> None:
        actions = ["back"] if self._index else []
        rows = []
        label = None
        if self._index < len(self._trials):
            trial = self._trials[self._index]
            label = self._labels.get(get_trial_key(trial))
            rows = self._build_rows(trial)
            actions += ["pass", "fail"]
        if label is not None:  # Skipping difficult trials would bias the sample.
            actions.append("next")
        html = render_template(
            "labelling.html",
            position=self._index + 1,
            trial_count=len(self._trials),
            label_count=len(self._labels),
            stale_count=self._stale_count,
            file_name=self._path.name,
            label=label,
            error_text=error_text,
            rows=rows,
            limit=_MAX_TEXT_LENGTH,
        )
        self.state = {
            "version": self.state.get("version", 0) + 1,
            "question": self._question,
            "actions": actions,
            "html": str(wrap_html(render_styles("trace", "labelling"), html)),
        }
