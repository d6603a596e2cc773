"""Cascades: steps that call an expensive function only if a cheap one has low confidence."""

import math
import re
from functools import cache, partial
from inspect import Signature
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter

from agentlab.decisions.classifier import Classifier, Examples, to_labelled_pairs
from agentlab.errors import ModelUnavailable, UsageError, get_error_status
from agentlab.flows import Outcome, success
from agentlab.flows.step import is_run_ending_error
from agentlab.flows.step_calls import Function, copy_step_metadata, create_caller
from agentlab.flows.type_hints import get_step_signature
from agentlab.results import statistics
from agentlab.results.verdicts import validate_fraction
from agentlab.run import Run
from agentlab.run.effects import execute_effect
from agentlab.statuses import NO_ANSWER
from agentlab.trace import Span

# The inside of a string, an empty string or list, or a character of a number or a keyword.
_JSON_CONTENT = re.compile(r""""((?:[^"\\]|\\.)+)"|""|\[\s*\]|[^\s{}\[\]:,"`]""")
_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])_+(?=\w)|(?<=[^\W\d_])[\s,.'/-]+(?=[^\W\d_])")
_TEXT_DELIMITERS = " \t\r\n\"'`*"


def cascade(cheap: Function, dear: Function, threshold: float) -> Function:
    """Return a step that calls `dear` only if `cheap` has low confidence or no answer.

    `cheap` returns `success(value, confidence)`, and is accepted at `threshold` or above. Its code
    and endpoint errors propagate, because hiding them would add calls to `dear`.
    """
    call_cheap = create_caller(cheap, keep_outcome=True)
    call_expensive = create_caller(dear)

    async def run_cascade(run: Run, step_input: Any) -> Any:
        try:
            with run.step("cheap") as step_run:
                outcome = await call_cheap(step_run, step_input)
        except Exception as error:
            if get_error_status(error) not in NO_ANSWER or is_run_ending_error(run, error):
                raise
        else:
            if not isinstance(outcome, Outcome):
                raise UsageError("A cascade's cheap step must return success(value, confidence).")
            if outcome.status == "success" and outcome.confidence >= threshold:
                return outcome.value
        with run.step("dear") as step_run:
            return await call_expensive(step_run, step_input)

    return copy_step_metadata(dear, run_cascade, cheap, threshold)


def take_back(
    decide: Function,
    examples: Examples | Classifier,
    *,
    held_out: Examples | None = None,
    margin: float = 0.05,
) -> Function:
    """Return a step that calls `decide` only if a classifier has low confidence.

    Args:
        decide: The step to replace.
        examples: Labelled cases, pairs of input and label, or a `Classifier`.
        held_out: Separate examples for selecting the threshold. The default is cross-validation.
        margin: The fraction of all cases that the classifier may misclassify.
    """
    validate_fraction(margin=margin)
    classifier = examples if isinstance(examples, Classifier) else Classifier(examples)
    pairs = None if held_out is None else to_labelled_pairs(held_out)
    example_count = classifier.size if pairs is None else len(pairs)
    if (
        not example_count
        or statistics.compute_difference_lower_bound(0, 0, example_count) <= -margin
    ):
        raise ValueError(
            f"{example_count} examples cannot show that mistakes stay under {margin:.0%}, "
            "even with none wrong. Give more, or a wider margin."
        )

    hint = get_step_signature(decide, "The decision").return_annotation
    hint = get_args(hint)[0] if get_origin(hint) is Outcome else hint
    output_adapter: TypeAdapter[Any] = TypeAdapter(Any if hint is Signature.empty else hint)

    async def predict_label(run: Run, step_input: Any) -> Outcome[Any]:
        prediction = await classifier(run, step_input)
        return success(output_adapter.validate_python(prediction.value), prediction.confidence)

    # The name of this function is part of the `run.shared` recording key.
    async def choose(run: Run) -> float:
        return await classifier.threshold(run, margin, pairs)

    get_cascade = cache(partial(cascade, predict_label, decide))

    async def run_cascade(run: Run, step_input: Any) -> Any:
        return await get_cascade(await run.shared(choose))(run, step_input)

    return copy_step_metadata(decide, run_cascade)


async def ask_with_confidence(
    run: Run, prompt: Any, output: Any = None, **options: Any
) -> Outcome[Any]:
    """Return `run.ask(prompt, output, **options)` as `success(value, confidence)`.

    The confidence is the joint probability of the answer's tokens.
    """
    with run.step(options.get("name", "ask")) as step_run:
        value = await step_run.ask(prompt, output, logprobs=True, **{"top_logprobs": 1} | options)
    assert step_run.options.span
    spans = run.trace.iter_descendants(step_run.options.span)
    reply = [span for span in spans if span.kind == "model"][-1].output
    if value == "":
        return success(value, 0.0)
    if not (tokens := (reply.get("logprobs") or {}).get("content") or []):

        async def raise_unavailable(_: Span) -> None:
            raise ModelUnavailable(
                f"{run.model.name} gave no log-probabilities, so there is no confidence. "
                "Use an endpoint that reports them."
            )

        # Only an error inside an effect stops the whole comparison.
        await execute_effect(run, Span("value", "confidence"), raise_unavailable, store=False)
    logprob = _sum_answer_logprobs(tokens, is_json=output not in (None, str))
    return success(value, round(math.exp(logprob), 3))


def _sum_answer_logprobs(tokens: list[dict[str, Any]], is_json: bool) -> float:
    """Return the log-probability of the `tokens` that spell the answer.

    Tokens that hold only JSON syntax, separators between words, or the quotes and period around a
    text answer are left out, because they do not distinguish answers.
    """
    text = "".join(token["token"] for token in tokens)
    if is_json:
        spans = [match.span(match.lastindex or 0) for match in _JSON_CONTENT.finditer(text)]
    else:
        start = len(text) - len(text.lstrip(_TEXT_DELIMITERS))
        spans = [(start, len(text.rstrip(_TEXT_DELIMITERS + ".!")))]
    offsets = {offset for start, stop in spans for offset in range(start, stop)}
    for separator in _WORD_SEPARATOR.finditer(text):
        offsets.difference_update(range(*separator.span()))
    total = 0.0
    offset = 0
    for token in tokens:
        end = offset + len(token["token"])
        if not offsets or not offsets.isdisjoint(range(offset, end)):
            total += token["logprob"]
        offset = end
    return total
