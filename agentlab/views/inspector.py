"""The dashboard panel that shows, compares and forks the selected trial."""

import asyncio
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
from markupsafe import Markup

from agentlab.errors import StudyError
from agentlab.plain import to_text
from agentlab.results.data import Trial
from agentlab.study.followups import fork
from agentlab.study.fork import UNCHANGED
from agentlab.trace import Span
from agentlab.views.diagnosis import render_pair_html
from agentlab.views.formatting import abbreviate_names, format_line, format_plural
from agentlab.views.markup import wrap_html
from agentlab.views.trace import describe_outcome, render_trace_html

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis

_HINT = Markup('<p class="note">Click a trial to see its trace.</p>')


class Inspector:
    """The panel for one trial of `results`. `widget` is its root widget."""

    def __init__(self, results: "ResultsAnalysis") -> None:
        self._results = results
        self._cases = {case.id: case for case in results.cases}
        labels = abbreviate_names(results.variants, 64)
        self._variant_labels = dict(zip(results.variants, labels, strict=True))
        self.trial: Trial | None = None
        self.fork_task: asyncio.Task[None] | None = None
        style = {"description_width": "initial"}
        self.beside = widgets.Dropdown(
            description="Beside", style=style, layout={"width": "auto", "max_width": "98%"}
        )
        self.change = widgets.Dropdown(description="Fork at", style=style)
        self.text = widgets.Textarea(layout={"width": "98%"})
        self.fork = widgets.Button(
            description="Run the fork", tooltip="Calls after it are paid for"
        )
        self.trace = widgets.HTML(wrap_html(_HINT))
        self._controls = widgets.HBox([self.beside, self.change]).add_class("controls")
        self._editor = widgets.VBox([self.text, self.fork])
        self.widget = widgets.VBox([self._controls, self._editor, self.trace])
        self.beside.observe(self._update_trace, "value")
        self.change.observe(self._update_editor, "value")
        self.fork.on_click(self._start_fork)
        self.open_trial(None)

    def open_trial(self, trial: Trial | None) -> None:
        """Show `trial`, or a hint if it is None."""
        self.trial = trial
        self._other_trials = [
            t for t in self._results.runs if trial and t.case == trial.case and t is not trial
        ]
        labels = [
            f"{self._variant_labels[t.variant]}, repeat {t.repeat}: "
            f"{describe_outcome(t, self._cases.get(t.case))}"
            for t in self._other_trials
        ]
        spans = trial.trace.spans if trial and self._results.origin else []
        changes = [
            (f"{number}. {format_line(span.name, 30)}: {part}", (number, part))
            for number, span in enumerate(spans[:200], 1)
            for part in (("prompt", "result") if span.kind == "model" else ("result",))
            if span.at
        ]
        self.beside.options = [("nothing", -1), *((name, n) for n, name in enumerate(labels))]
        self.change.options = [("no step", ()), *changes]
        self.beside.value = -1
        self.change.value = ()
        self._controls.layout.display = None if trial else "none"
        self._update_editor()
        self._update_trace()

    def _update_trace(self, _: object = None) -> None:
        if self.trial is None:
            html = _HINT
        elif self.beside.value in (None, -1):
            html = render_trace_html(self.trial, self._cases.get(self.trial.case))
        else:
            html = render_pair_html(
                self.trial, self._other_trials[self.beside.value], self._cases, stable=False
            )
        self.trace.value = wrap_html(html)

    def _update_editor(self, _: object = None) -> None:
        self._editor.layout.display = None if self.change.value else "none"
        if self.trial and self.change.value:
            number, part = self.change.value
            self.text.value = to_text(_get_editable_value(self.trial.trace.spans[number - 1], part))

    def _start_fork(self, _: object = None) -> None:
        assert self.trial
        self.fork.disabled = True
        self.fork_task = asyncio.ensure_future(self._run_fork(self.trial))

    async def _run_fork(self, trial: Trial) -> None:
        number, part = self.change.value
        value: Any = self.text.value
        if not isinstance(_get_editable_value(trial.trace.spans[number - 1], part), str):
            with suppress(ValueError):
                value = json.loads(value)
        changes = {"prompt": UNCHANGED, "result": UNCHANGED, part: value}
        try:
            forked = await fork(self._results, trial, number, **changes)
            calls = format_plural(forked.spent.calls, "call")
            note = f"The second is the fork, which paid for {calls}."
            html = Markup('<p class="note">{}</p>').format(note)
            html += render_pair_html(trial, forked.runs[0], self._cases, stable=False)
        except (ValueError, StudyError) as error:
            html = Markup('<p class="alert">{}</p>').format(format_line(str(error), 1_000))
        finally:
            self.fork.disabled = False
        self.trace.value = wrap_html(html)


def _get_editable_value(span: Span, part: str) -> Any:
    if part == "prompt":
        return to_text(span.messages[-1].get("content") or "")
    if span.kind != "model":
        return span.output
    message = (span.output or {}).get("message", {})
    return message if message.get("tool_calls") else message.get("content") or ""
