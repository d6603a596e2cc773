"""A widget that filters and reprices a comparison, projects its cost and shows traces."""

from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
from markupsafe import Markup

from agentlab.views import table
from agentlab.views.charts import build_charts, build_subtitle
from agentlab.views.diagnosis import render_failures, render_steps
from agentlab.views.formatting import abbreviate_names, format_line, format_plural
from agentlab.views.inspector import Inspector
from agentlab.views.markup import render_styles, render_template, wrap_html
from agentlab.views.snapshot import SnapshotMixin
from agentlab.views.svg import render_svg
from agentlab.views.trace import describe_kind
from agentlab.views.trial_picker import TrialPicker

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis

HOSTED_MODELS = ["gpt-6-luna", "gpt-6.2-sol", "claude-haiku-5-5", "claude-sonnet-5-6"]
PAGE_SIZE = 50
_STUDY_PRICE = ""
_FAILED_PREFIX = "failed: "
_UNSCORED = "excluded or stopped"
_CHART_GROUPS: dict[str, list[str]] = {
    "Cost and completion": ["frontier", "cost"],
    "Tokens and latency": ["tokens", "latency"],
    "Completion by tag": ["completion", "tags"],
}


class Dashboard(SnapshotMixin, widgets.VBox):  # type: ignore[misc]
    """The dashboard of `results`. `filtered_results` reflects the current filters and price."""

    def __init__(self, results: "ResultsAnalysis") -> None:
        self.filtered_results = results
        self._chart_groups = dict(_CHART_GROUPS)
        if results.metrics:
            self._chart_groups["Metrics"] = [metric.column for metric in results.metrics.values()]
        self._results_by_price = {_STUDY_PRICE: results}
        names = results.variants
        self._variant_labels = dict(zip(names, abbreviate_names(names, 64), strict=True))
        self.variants = {
            name: widgets.ToggleButton(True, description=label, layout={"width": "auto"})
            for name, label in self._variant_labels.items()
        }
        tag_labels = zip(abbreviate_names(results.tags, 60), results.tags, strict=True)
        tags = [("all cases", ()), *((label, (tag,)) for label, tag in tag_labels)]
        prices = [("the study's own", _STUDY_PRICE), *((name, name) for name in HOSTED_MODELS)]
        groups = dict.fromkeys(filter(None, _list_failure_groups(results)))
        outcomes = ["all trials", "failed", "passed", *groups]
        if results.trials["passed"].isna().any():
            outcomes.append(_UNSCORED)
        self.tag = _create_control(widgets.Dropdown, "Tag", options=tags)
        self.price = _create_control(widgets.Dropdown, "Price", options=prices)
        self.other_price = _create_control(
            widgets.Text, "or", placeholder="any hosted model, then Enter", continuous_update=False
        )
        self.volume = _create_control(
            widgets.BoundedIntText, "Cases a month", value=100_000, max=10**12, step=1_000
        )
        self.view = _create_control(widgets.Dropdown, "Charts", options=list(self._chart_groups))
        self.outcome = _create_control(widgets.Dropdown, "Show", options=outcomes)
        self.search = _create_control(widgets.Text, "Case", placeholder="part of an id")
        self.page = _create_control(widgets.BoundedIntText, "Page", value=1, min=1, max=1)
        self.message = widgets.HTML()
        self.table = widgets.HTML()
        self.bill = widgets.HTML()
        self.charts = widgets.HTML()
        self.diagnosis = widgets.HTML()
        self.picker = TrialPicker()
        self.inspector = Inspector(results)
        self.trace = self.inspector.trace
        super().__init__(self._build_layout())
        self.add_class("agentlab-dashboard")
        for controls, refresh in (
            ([*self.variants.values(), self.tag, self.price], self._apply_filters),
            ([self.other_price], self._add_price),
            ([self.volume], self._update_bill),
            ([self.view], self._update_charts),
            ([self.outcome, self.search], self._find_trials),
            ([self.page], self._list_trials),
        ):
            for control in controls:
                control.observe(refresh, "value")
        self.picker.observe(self._open_trace, "chosen")
        self._refresh_panels()

    def _build_layout(self) -> list[Any]:
        browser = widgets.HBox(
            [self.picker.add_class("trials"), self.inspector.widget.add_class("opened")]
        )
        return [
            widgets.HTML(render_styles("table", "trace", "dashboard"), layout={"display": "none"}),
            _create_row(widgets.Label("Variants"), *self.variants.values()),
            _create_row(self.tag, self.price, self.other_price, self.view),
            self.message,
            self.table,
            self.charts,
            _create_row(_create_heading("Monthly bill"), self.volume).add_class("section"),
            self.bill,
            _create_row(_create_heading("Diagnosis")).add_class("section"),
            self.diagnosis.add_class("diagnosis"),
            _create_row(_create_heading("Trials"), self.outcome, self.search, self.page).add_class(
                "section"
            ),
            browser.add_class("browser"),
        ]

    def _add_price(self, _: object = None) -> None:
        if not (name := self.other_price.value.strip()):
            self._show_alert("")
            return
        try:
            self._get_priced_results(name)
        except ValueError:
            self._show_alert(
                f"No price is listed for {format_line(name)!r}, so the price is unchanged. "
                'Check the spelling, write "provider:model", or open '
                "results.priced_as(Price(input=..., output=...)).dashboard()."
            )
            return
        if name not in [value for _, value in self.price.options]:
            self.price.options = [*self.price.options, (format_line(name, 60), name)]
        self.price.value = name
        self.other_price.value = ""

    def _get_priced_results(self, name: str) -> "ResultsAnalysis":
        if name not in self._results_by_price:
            self._results_by_price[name] = self._results_by_price[_STUDY_PRICE].priced_as(name)
        return self._results_by_price[name]

    def _apply_filters(self, _: object = None) -> None:
        names = [name for name, button in self.variants.items() if button.value]
        self.add_class("busy")
        try:
            self.filtered_results = self._get_priced_results(self.price.value)
            if self.tag.value or names != self.filtered_results.variants:
                self.filtered_results = self.filtered_results.only(names, self.tag.value or None)
            self._show_alert("" if names else "Choose at least one variant.")
            self._refresh_panels()
        except ValueError as error:
            self._show_alert(str(error))
        finally:
            self.remove_class("busy")

    def _show_alert(self, text: str) -> None:
        self.message.value = (
            wrap_html(Markup('<p class="alert">{}</p>').format(text)) if text else ""
        )

    def _refresh_panels(self) -> None:
        self.table.value = (
            wrap_html(table.render_html(self.filtered_results))
            if self.filtered_results.variants
            else ""
        )
        self._update_charts()
        self._update_bill()
        parts = (
            Markup("<div>{}</div>").format(render_table(self.filtered_results))
            for render_table in (render_failures, render_steps)
        )
        self.diagnosis.value = wrap_html(*parts) if self.filtered_results.variants else ""
        self._find_trials()

    def _update_charts(self, _: object = None) -> None:
        names = self._chart_groups[self.view.value] if self.filtered_results.runs else []
        self.charts.value = wrap_html(*map(render_svg, build_charts(self.filtered_results, names)))

    def _update_bill(self, _: object = None) -> None:
        self.bill.value = wrap_html(self._render_bill()) if self.filtered_results.variants else ""

    def _render_bill(self) -> Markup:
        bill = table.render_frame_html(
            table.build_monthly_bill(self.filtered_results, self.volume.value)
        )
        is_priced = (
            self.filtered_results.pricing or self.filtered_results.trials["cost"].gt(0).any()
        )
        hint = [] if is_priced else ["Choose a price to see a bill."]
        return render_template(
            "table.html", label=self._format_bill_label(), table=bill, notes=hint
        )

    def _format_bill_label(self) -> str:
        volume = format_plural(self.volume.value, "case")
        return format_line(f"{volume} a month: {build_subtitle(self.filtered_results)}", 400)

    def _find_trials(self, _: object = None) -> None:
        trials = self.filtered_results.trials
        if self.outcome.value == _UNSCORED:
            trials = trials[trials["passed"].isna()]
        elif self.outcome.value in ("failed", "passed"):
            trials = trials[trials["passed"].isin([self.outcome.value == "passed"])]
        elif self.outcome.value != "all trials":
            groups = _list_failure_groups(self.filtered_results)
            trials = trials.loc[[group == self.outcome.value for group in groups]]
        if text := self.search.value.strip():
            trials = trials[trials["case"].str.contains(text, case=False, regex=False)]
        # Group by case, so that the trials of one input are adjacent.
        self._matching_trials = trials.iloc[trials["case"].factorize()[0].argsort(kind="stable")]
        self.page.value = 1
        self.page.max = max(1, -(-len(trials) // PAGE_SIZE))
        self._list_trials()

    def _list_trials(self, _: object = None) -> None:
        start_index = (self.page.value - 1) * PAGE_SIZE
        page = self._matching_trials.iloc[start_index : start_index + PAGE_SIZE]
        self._page_trials = [self.filtered_results.runs[index] for index in page.index]
        kinds = [self.filtered_results.failure_kinds[index] for index in page.index]
        case_ids = page["case"].unique()
        case_labels = dict(zip(case_ids, abbreviate_names(case_ids, 24), strict=True))
        rows = zip(
            self._page_trials,
            page["variant"].map(self._variant_labels),
            page["case"].map(case_labels),
            map(describe_kind, self._page_trials, kinds),
            page["input_tokens"] + page["output_tokens"],
            strict=True,
        )
        match_count = len(self._matching_trials)
        html = render_template(
            "trials.html",
            rows=list(rows),
            is_estimated="estimated_calls" in page,
            start_index=start_index,
            match_count=match_count,
        )
        self.picker.html = wrap_html(html) if self.filtered_results.variants else ""
        self.picker.chosen = next(
            (n for n, t in enumerate(self._page_trials) if t is self.inspector.trial), -1
        )
        self._open_trace()

    def _open_trace(self, _: object = None) -> None:
        chosen = self.picker.chosen
        trial = self._page_trials[chosen] if 0 <= chosen < len(self._page_trials) else None
        if trial is not self.inspector.trial:
            self.inspector.open_trial(trial)

    def __repr__(self) -> str:
        bill = table.build_monthly_bill(self.filtered_results, self.volume.value)
        rows = "No trial finished." if bill.empty else table.render_frame_text(bill)
        return f"Dashboard. {self._format_bill_label()}\n{rows}"

    def render_snapshot(self) -> Markup:
        """Return the cost projection."""
        hint = Markup('<p class="note">Run this cell in JupyterLab to use the dashboard.</p>')
        return wrap_html(render_styles("table"), self._render_bill(), hint)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return dict(super()._repr_mimebundle_(**options)) | self._build_snapshot()


def _list_failure_groups(results: "ResultsAnalysis") -> list[str | None]:
    """Return the entry of the Show menu for each trial's failure kind, or None if it has none."""
    return [
        kind and _FAILED_PREFIX * trial.is_measured + describe_kind(trial, kind)
        for trial, kind in zip(results.runs, results.failure_kinds, strict=True)
    ]


def _create_control(kind: Any, description: str, **options: Any) -> Any:
    style = {"description_width": "initial"}
    layout = {"width": "230px"}
    return kind(description=description, style=style, layout=layout, **options)


def _create_row(*children: Any) -> Any:
    return widgets.HBox(children).add_class("controls")


def _create_heading(text: str) -> Any:
    return widgets.Label(text).add_class("heading")
