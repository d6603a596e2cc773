"""The public `compare`, `Results` and `playground`, which join the study, results and views."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from agentlab.cases.case import Case
from agentlab.cases.grading import Graders
from agentlab.models.model import Model
from agentlab.models.pricing import Price
from agentlab.replay.cursor import Mode
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.conversations import separate_users
from agentlab.results.data import DEFAULT_MARGIN, Trial
from agentlab.run.budget import Budget
from agentlab.run.execution import Variant
from agentlab.study import cli_overrides
from agentlab.study.compare import create_comparison, execute_comparison
from agentlab.study.example_overlap import describe_example_overlap
from agentlab.study.fork import UNCHANGED
from agentlab.study.metadata import bind_metadata
from agentlab.views.progress import display_progress

if TYPE_CHECKING:
    from pandas import DataFrame

    from agentlab.analysis.audit.result import Audit
    from agentlab.results.gate import Check
    from agentlab.tools import Tools


class Results(ResultsAnalysis):
    """What `compare` found: every trial, with tables, verdicts, charts and exports."""

    @separate_users
    def verdict(
        self,
        baseline: str | None = None,
        *,
        margin: float = DEFAULT_MARGIN,
        min_completion: float | None = None,
        metric: str | None = None,
    ) -> Any:
        """`versus` and `recommend` in words, for display. The baseline defaults to the first."""
        from agentlab.views.verdict import render_verdict

        return render_verdict(self, baseline or self.variants[0], margin, min_completion, metric)

    @separate_users
    def check(
        self,
        baseline: str | Path | Results,
        *,
        cost_margin: float = 0.1,
        strict: bool = False,
        variants: Iterable[str] | None = None,
        metric: str | None = None,
    ) -> Check:
        """Check whether any variant completes less, scores less or costs more than in `baseline`.

        Args:
            cost_margin: The share by which cost may rise.
            strict: Fail on any case that always passed and now never does, even by chance.
            variants: Those of the baseline to check. By default all, and a missing one fails.
                A dict leaves none out, and maps old names to present ones.
            metric: The one metric to check beside cost, instead of completion and every quality
                score. A measurement fails on a significant change in either direction.
        """
        from agentlab.results import gate

        before = baseline if isinstance(baseline, Results) else Results.load(baseline)
        return gate.check_regression(self, before.primary, cost_margin, strict, variants, metric)

    async def regrade(
        self,
        grade: Graders | None,
        *,
        judge: Model | None = None,
        recording: str | Path | None = None,
        mode: Mode | None = None,
        concurrency: int = 8,
        max_cost: float = 20.0,
        max_tokens: int = 50_000_000,
        progress: bool = True,
    ) -> Results:
        """New results with the same trials, graded by `grade` instead. No variant is called.

        Args:
            grade: As in `compare`, except that no grader can take `world`.
            judge, recording, mode: As in `compare`. By default those of the study, unless these
                results were loaded from a file.
            concurrency, max_cost, max_tokens, progress: As in `compare`, for the judge's calls.
        """
        from agentlab.study.regrade import regrade_results

        display = display_progress if progress else None
        limits = {"concurrency": concurrency, "max_cost": max_cost, "max_tokens": max_tokens}
        return await regrade_results(self, grade, judge, recording, mode, display, **limits)

    def side_by_side(self, one: Trial | tuple[Any, ...], other: Trial | tuple[Any, ...]) -> Any:
        """Two trials, or `(variant, case)` pairs, with their first difference marked."""
        from agentlab.views.notebook import render_side_by_side

        first, second = (t if isinstance(t, Trial) else self.trial(*t) for t in (one, other))
        return render_side_by_side(self, first, second)

    async def fork(
        self,
        variant: str,
        case: str,
        step: int,
        *,
        prompt: Any = UNCHANGED,
        result: Any = UNCHANGED,
        repeat: int = 0,
    ) -> Results:
        """The trial again, changed at `step` of its trace. Only later calls are paid for.

        Args:
            prompt: Text for the last message, a list of messages, or a function of that list.
            result: What the tool, the person or the model gives instead.
        """
        from agentlab.study.followups import fork

        forked = await fork(self, self.trial(variant, case, repeat), step, prompt, result)
        return cast(Results, forked)

    async def explain(
        self, variant: str, case: str, repeat: int = 0, *, model: Model | None = None
    ) -> str:
        """A model's account of why a trial failed, marked as a model's."""
        from agentlab.study.followups import explain

        return await explain(self, self.trial(variant, case, repeat), model)

    def to_otel(self, to: Any, *, content: bool = False) -> int:
        """Send each trial as an OpenTelemetry trace, and return the number of spans.

        Args:
            to: The URL of an OTLP/HTTP endpoint, a `SpanExporter` or a `TracerProvider`.
            content: Also send prompts, replies, tools' arguments and results, and error texts.
        """
        from agentlab.results.otel import export_results

        return export_results(self, to, content)

    def report(
        self,
        path: str | Path,
        *,
        title: str | None = None,
        baseline: str | None = None,
        margin: float = DEFAULT_MARGIN,
        min_completion: float | None = None,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        """Write one offline HTML file: a recommendation, verdicts, cost by step and trials.

        Args:
            baseline, margin: As in `verdict`. The saving is measured against `baseline`.
            min_completion: Recommend as `recommend` does, instead of against `baseline`.
            redact: Receives each name and text in the results, and returns the text to show.
        """
        from agentlab.views.report import write_report

        write_report(self, Path(path), title, baseline, margin, min_completion, redact)

    @separate_users
    def dashboard(self) -> Any:
        """A widget to filter trials, switch prices, project a bill and open traces."""
        from agentlab.views.dashboard import Dashboard

        return Dashboard(self)

    @separate_users
    def chart(self, name: str) -> Any:
        """ "completion", "tokens", "cost", "latency", "frontier", "tags", or a metric."""
        from agentlab.views.notebook import render_chart

        return render_chart(self, name)

    def trace(self, variant: str, case: str, repeat: int = 0) -> Any:
        """One trial's timeline, for display. `trial(...).trace` holds the spans."""
        from agentlab.views.notebook import render_trace

        return render_trace(self, variant, case, repeat)

    @separate_users
    def table(self) -> Any:
        """The formatted table and its notes, for display without the charts."""
        from agentlab.views.notebook import render_summary

        return render_summary(self)

    @separate_users
    def __repr__(self) -> str:
        from agentlab.views.table import render_text

        return render_text(self)

    @separate_users
    def _ipython_display_(self) -> None:
        from agentlab.views.notebook import display_results

        display_results(self)


async def compare(
    variants: Iterable[Variant] | Mapping[str, Variant],
    cases: Iterable[Case] | DataFrame,
    *,
    model: Model,
    grade: Graders | None = None,
    world: Callable[..., Any] | None = None,
    judge: Model | None = None,
    user_model: Model | None = None,
    repeats: int = 1,
    concurrency: int = 8,
    recording: str | Path | None = None,
    mode: Mode = "record",
    budget: Budget | None = None,
    max_cost: float = 20.0,
    max_tokens: int = 50_000_000,
    pilot: int | None = None,
    stop_early: bool | str = False,
    executor: Any = None,
    progress: bool = True,
) -> Results:
    """Run every variant on every case, and measure what each one costs.

    Args:
        variants: Functions `async def f(run, input)`, or a dict that names them.
        cases: A list of `Case`, or a DataFrame.
        model: The default model of each run.
        repeats: The number of trials of each variant on each case.
        grade: `grade(output, expected)` says whether a trial passed. It may also name `case`,
            `trace`, `world` and `judge`. All graders of a list must agree. A dict names each
            grader as a metric, and one that returns a number is a measurement. By default the
            output must equal the case's `expected`.
        world: Makes a fresh `run.world` for each trial, such as a database. It may name `case`.
        judge: The model that scores a rubric. By default, `model`.
        user_model: The model that follows a case's `user_instructions`. By default, `model`.
        concurrency: Trials at a time. The embedded model always takes one.
        recording: The directory for replies. By default a private one under `.agentlab/`.
        mode: "record" reuses replies and pays for the rest, "replay" never calls a model, and
            "fresh" pays for everything and, once complete, replaces the replies to its requests.
        budget: The limits of each trial.
        max_cost: Stop after spending this many US dollars on new calls.
        max_tokens: The same in tokens, when the model's price is unknown.
        pilot: Run only this many cases, drawn at random. `estimate()` then prices the rest.
        stop_early: Stop once every variant has a verdict against the one named, or the first.
        progress: Whether to show a progress bar during live calls.
        executor: A `dask.distributed.Client`, whose workers then run the trials.
    """
    comparison = create_comparison(
        variants,
        cases,
        model=model,
        grade=grade,
        world=world,
        judge=judge,
        user_model=user_model,
        repeats=repeats,
        concurrency=concurrency,
        recording=recording,
        mode=mode,
        budget=budget,
        max_cost=max_cost,
        max_tokens=max_tokens,
        pilot=pilot,
        stop_early=stop_early,
        executor=executor,
    )
    bind_metadata(comparison, Results)
    display = display_progress if progress else None
    results = cast(Results, await execute_comparison(comparison, display))
    if overlap := describe_example_overlap(results):
        warnings.warn(overlap, stacklevel=2)
    if output_directory := comparison.setup.out:
        results.save(output_directory / "results.json")
        results.to_csv(output_directory / "trials.csv")
        results.report(output_directory / "report.html")
        cli_overrides.mark_reported()
    return results


def load_logs(
    source: str | PathLike[str] | Iterable[str | PathLike[str]],
    columns: Mapping[str, str] | None = None,
    *,
    model: str | None = None,
    price: Price | str | None = None,
    skip_damaged: bool = False,
) -> Results:
    """Read an agent's logs as results, with one trial for each conversation.

    Args:
        source: A file, a directory or a list of them. The format is detected from the content.
        columns: The column of each field that has none of its own name, such as
            `{"messages": "traj", "case": "task_id", "repeat": "trial", "passed": "reward"}`.
        model: The model of the calls for which the log names none.
        price: A `Price` or a hosted model's name, for all calls. By default a call has its
            logged cost, or else the list price of its model.
        skip_damaged: Warn about damaged rows and load the others, instead of raising ValueError.
    """
    from agentlab.analysis.logs import read_logs

    return read_logs(Results, source, columns, model=model, price=price, skip_damaged=skip_damaged)


def assert_no_regression(results: Results, baseline: str | Path | Results, **options: Any) -> None:
    """`results.check(baseline, ...)` as an assertion, with the summary as its message."""
    __tracebackhide__ = True
    if not (outcome := results.check(baseline, **options)):
        raise AssertionError(outcome.markdown())


def playground(
    variants: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
    *,
    model: Model,
    input: Any = "",
    prompts: MutableMapping[str, str] | None = None,
    world: Callable[..., Any] | None = None,
    budget: Budget | None = None,
) -> Any:
    """A widget that runs the variants on one input, and shows their answers side by side.

    Args:
        variants, model: As in `compare`.
        input: The first input. One that is not text is edited as JSON, and keeps its type.
        prompts: The dict of name to text that the variants read. Edits last for one run.
        world, budget: As in `compare`.
    """
    from agentlab.views.playground import Playground

    editable = {} if prompts is None else prompts
    return Playground(compare, variants, model, input, editable, world=world, budget=budget)


def chart_models(results: Iterable[Results], measure: str = "completion") -> Any:
    """Plot each variant across models, for display.

    Args:
        results: One `Results` for each model, all on the same cases.
        measure: "completion", "tokens", "cost" or "latency".
    """
    from agentlab.views.model_chart import render_model_chart

    return render_model_chart(results, measure)


def audit_traces(
    results: Results,
    read_only_tools: Iterable[str] | Tools = (),
    *,
    variants: Iterable[str] | str | None = None,
) -> Audit:
    """Find where the money in `results` goes, and which model calls code could make.

    Savings are counts on the traces of held-out cases. Only a rerun shows their effect on
    completion.

    Args:
        results: The results of `load_logs` or of `compare`. If they have both scripted and
            simulated users, only the scripted cases are audited.
        read_only_tools: The names of the tools that change nothing, or a `Tools`, of which those
            with `risk="read"` count. Any other tool gets only advice.
        variants: The variants to audit, each with its own rules. The default is all.
    """
    from agentlab.analysis.audit.result import create_audit

    return create_audit(results, read_only_tools, variants)
