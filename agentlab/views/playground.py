"""A widget that runs variants on an editable input and prompts, and shows their outputs."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from markupsafe import Markup
from pydantic import TypeAdapter

from agentlab.cases.case import Case
from agentlab.errors import describe_error
from agentlab.models.model import Model
from agentlab.plain import compute_digest, to_text
from agentlab.results.analysis import ResultsAnalysis
from agentlab.study.variants import get_named_variants
from agentlab.views import table
from agentlab.views.bindings import Bindings
from agentlab.views.formatting import format_line
from agentlab.views.markup import render_styles, render_template, wrap_html
from agentlab.views.snapshot import SnapshotMixin
from agentlab.views.trace import render_trace_html

_NOTE = Markup('<p class="note">{}</p>')
_ALERT = Markup('<p class="alert">{}</p>')
# Completion and latency percentiles are undefined for a single ungraded input.
_COLUMN_LABELS = {
    "tokens": "tokens",
    "calls": "calls",
    "cases": "cost of 1,000",
    "no cache": "without the cache",
    "mean": "latency",
}


class _KernelState:
    """Prevents a run from overlapping a cell or another run, since edits mutate a shared dict."""

    def __init__(self) -> None:
        self.in_cell = False
        self.cleanup = ExitStack()  # closing it cancels the run and restores the prompts
        if shell := get_ipython():
            self.in_cell = True
            shell.events.register("pre_run_cell", self.on_cell_start)
            shell.events.register("post_run_cell", self.on_cell_end)

    def on_cell_start(self, _: object) -> None:
        self.in_cell = True
        self.cleanup.close()

    def on_cell_end(self, _: object) -> None:
        self.in_cell = False


_kernel = _KernelState()


class Playground(SnapshotMixin, widgets.VBox):  # type: ignore[misc]
    """Runs `variants` on `model` through `compare`, with `initial_input` and `prompts` editable.

    `compare_options` are passed to `compare`. `running` is the task of the latest run, and
    `results` is its result.
    """

    def __init__(
        self,
        compare: Callable[..., Awaitable[ResultsAnalysis]],
        variants: Any,
        model: Model,
        initial_input: Any,
        prompts: MutableMapping[str, str],
        **compare_options: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f'model must be a Model, such as Model("local"), not {model!r}.')
        if not isinstance(prompts, MutableMapping) or not all(
            isinstance(text, str) for text in prompts.values()
        ):
            raise TypeError("prompts must be the dict of name to text that the variants read.")
        self._variants = get_named_variants(variants)
        self._model = model
        self._compare_options = compare_options
        self._run_comparison = compare
        self._bindings = Bindings(variants, self._variants)
        self._initial_input = initial_input
        self._prompts = prompts
        self.running: asyncio.Task[ResultsAnalysis] | None = None
        self.results: ResultsAnalysis | None = None
        self.input = _create_textarea("Input", to_text(initial_input))
        self.prompts = {
            name: _create_textarea(format_line(name, 40), text) for name, text in prompts.items()
        }
        self.run = widgets.Button(description="Run", icon="play", tooltip="New calls are paid for")
        self.stop = widgets.Button(description="Stop", icon="stop", disabled=True)
        self.answers = widgets.HTML()
        sheets = widgets.HTML(
            render_styles("table", "trace", "playground"), layout={"display": "none"}
        )
        buttons = widgets.HBox([self.run, self.stop])
        super().__init__([sheets, self.input, *self.prompts.values(), buttons, self.answers])
        self.add_class("agentlab-playground")
        self.run.on_click(self._start_run)
        self.stop.on_click(lambda _: _kernel.cleanup.close())

    def _start_run(self, _: object) -> None:
        if self.run.disabled:  # the second click of a double click
            return
        if _kernel.in_cell:
            self._show_html(_ALERT.format("A cell is running. Press Run when it has finished."))
            return
        _kernel.cleanup.close()
        texts = {name: box.value for name, box in self.prompts.items()}
        edits = {name: text for name, text in texts.items() if text != self._prompts.get(name)}
        cleanup = ExitStack()
        _kernel.cleanup = cleanup
        cleanup.callback(self._prompts.update, dict(self._prompts))
        self._prompts.update(edits)
        self.results = None
        self.running = asyncio.ensure_future(self._compare_variants(self.input.value))
        cleanup.callback(self.running.cancel)
        self.running.add_done_callback(lambda task: self._finish_run(task, cleanup, edits))
        self.run.disabled = True
        self.stop.disabled = False
        self._show_html(_NOTE.format(f"Running on {format_line(self._model.name)}…"))

    async def _compare_variants(self, text: str) -> ResultsAnalysis:
        initial_input = self._initial_input
        if text != to_text(initial_input):
            initial_input = (
                text
                if isinstance(initial_input, str)
                else TypeAdapter(type(initial_input)).validate_json(text)
            )
        self._variants = self._bindings.resolve_variants()
        case = Case(id=f"input-{compute_digest(text, 6)}", input=initial_input)
        return await self._run_comparison(
            self._variants, [case], model=self._model, progress=False, **self._compare_options
        )

    def _finish_run(
        self, task: asyncio.Task[ResultsAnalysis], cleanup: ExitStack, edits: dict[str, str]
    ) -> None:
        cleanup.close()
        self.run.disabled = False
        self.stop.disabled = True
        if task.cancelled():
            self._show_html(_NOTE.format("Stopped. The replies so far are kept for the next run."))
        elif error := task.exception():
            self._show_html(_ALERT.format(format_line(describe_error(error), 1_000)))
        else:
            self.results = task.result()
            self._show_html(self._render_stale_notice() + _render_answers(self.results, edits))

    def _render_stale_notice(self) -> Markup:
        if not (names := self._bindings.find_stale_names(self._variants)):
            return Markup()
        return _ALERT.format(
            f"These answers use an earlier definition of {format_line(', '.join(names))}. "
            "Run the cells that build the variants, and then the playground's cell, again."
        )

    def _show_html(self, html: Markup) -> None:
        self.answers.value = wrap_html(html)

    def __repr__(self) -> str:
        return format_line(f"Playground: {', '.join(self._variants)} on {self._model.name}", 400)

    def render_snapshot(self) -> Markup:
        """Return the names of the variants and the model."""
        return wrap_html(_NOTE.format(f"{self!r}. Run this cell in JupyterLab to use it."))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return dict(super()._repr_mimebundle_(**options)) | self._build_snapshot()


def _create_textarea(name: str, text: str) -> Any:
    rows = min(12, 2 + text.count("\n") + len(text) // 120)
    return widgets.Textarea(text, description=name, rows=rows, layout={"width": "auto"})


def _render_answers(results: ResultsAnalysis, edits: Mapping[str, str]) -> Markup:
    metrics = table.build_comparison_table(results).droplevel(0, axis=1)[list(_COLUMN_LABELS)]
    metrics = metrics.rename(columns=_COLUMN_LABELS)
    answers = {
        format_line(t.variant): t.output if t.status == "ok" else t.status for t in results.runs
    }
    metrics.insert(
        0, "answer", [format_line(answers.get(name, "stopped"), 40) for name in metrics.index]
    )
    sent = [
        to_text(message.get("content"))
        for trial in results.runs
        for call in trial.trace.calls
        for message in call.messages
    ]
    unsent = [
        f"No request held the edited {format_line(name)} word for word. "
        "If the notebook has made its prompts anew, run the playground's cell again."
        for name, text in edits.items()
        if not any(text.strip() in content for content in sent)
    ]
    notes = [*table.build_notes(results), *unsent]
    html = render_template(
        "table.html", label=results.label, table=table.render_frame_html(metrics), notes=notes
    )
    return html + render_template(
        "pair.html", divergence="", sides=[render_trace_html(t) for t in results.runs]
    )
