"""Operations on finished results that make further model calls: forks and explanations."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agentlab.cases.case import Case
from agentlab.cases.grading.grader import DEFAULT_REASON
from agentlab.models.messages import Reply
from agentlab.models.model import Model
from agentlab.plain import to_text
from agentlab.results.data import Trial
from agentlab.run import Run
from agentlab.study.compare import create_comparison, execute_comparison
from agentlab.study.fork import create_edit
from agentlab.trace import Span

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis

_EXPLAIN_PROMPT = (
    "This is the record of an agent's failed attempt. Say in two sentences what went wrong."
)
_MAX_LINE_CHARS = 400  # characters


async def fork(
    results: "ResultsAnalysis", trial: Trial, step: int, prompt: Any, result: Any
) -> "ResultsAnalysis":
    """Rerun `trial` with a new `prompt` or `result` at `step`, and return the fork's results."""
    if (origin := results.origin) is None:
        raise ValueError("A fork runs the variant's code, so it needs results from `compare`.")
    if origin.edit:
        raise ValueError("These results are a fork. Fork the trial that they came from.")
    edit = create_edit(trial.trace, step, prompt, result)
    setup = replace(
        origin.setup,
        variants={trial.variant: origin.setup.variants[trial.variant]},
        cases=[case for case in origin.setup.cases if case.id == trial.case],
        out=None,
    )
    comparison = replace(
        origin,
        setup=setup,
        mode="replay" if origin.mode == "replay" else "record",
        repeats=[trial.repeat],
        edit=edit,
        study=origin.study.create_session(),
        stop_early=None,
        pilot_of=None,
        executor=None,
    )
    forked = await execute_comparison(comparison)
    if not (edit.was_reached or forked.stopped):
        raise ValueError(
            f"The trial did not reach step {step} again: its code or a tool's result has changed."
        )
    return forked


async def explain(results: "ResultsAnalysis", trial: Trial, model: Model | None) -> str:
    """Return why `trial` failed, according to `model` or the study's model."""
    origin = results.origin
    if not (model := model or (origin.setup.model if origin else None)):
        raise ValueError(
            "These results were loaded from a file, so name a model: model=Model(...)."
        )
    if trial.passed:
        raise ValueError(f"{trial.variant} passed {trial.case}, so there is no failure to explain.")
    case = next(case for case in results.cases if case.id == trial.case)
    lines = [f"Task: {to_text(case.input)}", *filter(None, map(_describe_span, trial.trace.spans))]
    lines += [f"It ended with: {trial.error or to_text(trial.output)}"]
    if case.expected is not None:
        lines.append(f"Expected: {to_text(case.expected)}")
    if trial.reason:
        lines.append(f"The grader said: {_remove_details(trial.reason)}")
    lines = [line[:_MAX_LINE_CHARS] for line in lines]
    half = max(4, model.context_tokens // _MAX_LINE_CHARS)
    lines = lines if len(lines) <= 2 * half else [*lines[:half], "…", *lines[-half:]]

    # The function's name is the name of its recording file.
    async def explanation(run: Run, record: str) -> str:
        return str(await run.ask(f"{record}\n\n{_EXPLAIN_PROMPT}"))

    comparison = create_comparison(
        [explanation],
        [Case(id=f"{trial.variant}/{trial.case}", input="\n".join(lines))],
        model=model,
        recording=origin.setup.recording if origin else None,
        mode="replay" if origin and origin.mode == "replay" else "record",
    )
    explained = await execute_comparison(comparison)
    if (answer := explained.runs[0]).status != "ok":
        raise RuntimeError(f"{model.name} gave no explanation: {answer.error}")
    return f"Written by {model.name}, which may be wrong: {answer.output}"


def _remove_details(reason: str) -> str:
    """Return `reason` without the differing fields and steps, to match recorded explanations."""
    reason = re.sub(
        r"(wrong path: (called [^;]*|\d+ detours, where \d+ are allowed)); .*",
        r"\1",
        reason,
        flags=re.DOTALL,
    )
    if not reason.startswith(f"{DEFAULT_REASON}: ") or ": expected " not in reason:
        return reason
    _, separator, path_error = reason.partition("; wrong path: ")
    return DEFAULT_REASON + separator + path_error


def _describe_span(span: Span) -> str | None:
    if span.kind == "model":
        reply_text = span.output and Reply(span.output["message"], span).text
        return f"The model said: {reply_text or span.error}" if reply_text or span.error else None
    if span.kind in ("tool", "human"):
        return f"{span.name}({to_text(span.input)}) gave: {span.error or to_text(span.output)}"
    return None
