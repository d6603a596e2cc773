"""Render the result of `validate_judge` as HTML and as text."""

import math
import textwrap

import pandas as pd

from agentlab.analysis.judges.validation import JudgeStatistics, describe_ignored
from agentlab.views.formatting import (
    format_completion,
    format_line,
    format_percent,
    format_plural,
)
from agentlab.views.markup import render_styles, render_template, wrap_html
from agentlab.views.table import render_frame_html, render_frame_text

_MAX_DISAGREEMENTS = 10
_LINE_WIDTH = 100


class JudgeValidation(JudgeStatistics):
    """The result of `validate_judge`. Its attributes are those of `JudgeStatistics`."""

    def __repr__(self) -> str:
        tables = [f"{title}\n{render_frame_text(table)}" for title, table in self._build_tables()]
        notes = "\n".join(textwrap.fill(note, _LINE_WIDTH) for note in self._build_notes())
        heading = f"{self._describe_study()}\n{self._describe_agreement()}"
        return "\n\n".join(filter(None, [heading, *tables, notes]))

    def _repr_html_(self) -> str:
        html = render_template(
            "judge_validation.html",
            heading=self._describe_agreement(),
            caption=self._describe_study(),
            tables=[(title, render_frame_html(table)) for title, table in self._build_tables()],
            notes=self._build_notes(),
        )
        return str(wrap_html(render_styles("table"), html))

    def _describe_study(self) -> str:
        parts = [f"Outputs of {self.results.model}"]
        if self.metric:
            parts.append(f"metric {self.metric}")
        if self.results.judge:
            parts.append(f"judged by {self.results.judge}")
        if self.results.stopped:
            parts.append("partial run")
        if unscored_count := sum(trial.passed is None for trial in self.results.runs):
            parts.append(f"without {format_plural(unscored_count, 'excluded or stopped trial')}")
        return format_line(", ".join(parts), 400)

    def _describe_agreement(self) -> str:
        agreement = format_completion(self.agreement, *self.agreement_interval)
        kappa = "undefined" if math.isnan(self.kappa) else f"{self.kappa:.2f}"
        return f"Agreement {agreement} on {format_plural(self.label_count, 'label')}, kappa {kappa}"

    def _build_tables(self) -> list[tuple[str, pd.DataFrame]]:
        intervals = self.completion[["corrected", "corrected_low", "corrected_high"]].to_numpy()
        completion = self.completion[["trials", "labels"]].assign(
            agreement=self.completion["agreement"].map(format_percent),
            judged=self.completion["judged"].map(format_percent),
            corrected=[format_completion(*row) for row in intervals],
        )
        completion.index = pd.Index([format_line(name, 40) for name in completion.index])
        confusion = self.confusion.add_prefix("judged ").add_prefix("labelled ", axis=0)
        tables = [
            ("Completion as judged, and corrected with its 95% interval", completion),
            ("Confusion matrix", confusion.rename_axis(index=None, columns=None)),
        ]
        if len(self.disagreements):
            tables.append(self._build_disagreement_table())
        return tables

    def _build_disagreement_table(self) -> tuple[str, pd.DataFrame]:
        shown = self.disagreements.head(_MAX_DISAGREEMENTS)
        table = shown[["variant", "case", "repeat"]].map(format_line, limit=20)
        for column in ("label", "judge"):
            table[column] = shown[column].map({True: "pass", False: "fail"})
        if shown["output"].notna().any():
            table["output"] = [format_line(output, 45) for output in shown["output"]]
        if not shown["repeat"].any():
            table = table.drop(columns="repeat")
        title = "Disagreements"
        if len(shown) < len(self.disagreements):
            title += f" (the first {len(shown)} of {len(self.disagreements):,})"
        return title, table

    def _build_notes(self) -> list[str]:
        notes = []
        if math.isnan(self.kappa):
            notes.append("Kappa is undefined because all labels and verdicts have the same value.")
        if self.completion["corrected"].isna().any():
            notes.append("A variant with no labels is not corrected: errors differ by variant.")
        if self.results.primary is not self.results:
            notes.append('Completion covers scripted users only. See only(user="simulated").')
        elif self.results.user_model:
            notes.append(f"The users are simulated by {format_line(self.results.user_model)}.")
        if len(self.ignored):
            notes.append(f"{describe_ignored(self.ignored)} See .ignored.")
        return notes
