"""A synthetic study for tests of the views."""

import random
from dataclasses import replace
from datetime import UTC, datetime

from agentlab import Case, Results
from agentlab.results.data import Trial
from agentlab.run.budget import Spending
from agentlab.trace import Span, Trace, Usage

# calls, input tokens per call, seconds per call, completion
DESIGNS = {
    "react": (4, 1200, 3.6, 0.3),
    "one_call": (1, 620, 4.5, 0.42),
    "extract_then_compute": (1, 560, 3.4, 0.45),
    "code_first": (1, 180, 0.7, 0.9),
    "no_model": (0, 0, 0.0, 0.7),
}
TAGS = ["plain", "distractor", "quantity", "correction", "words"]
PROMPT_PREFIX = [{"role": "system", "content": "Add up the expenses in a message. " * 20}] + [
    {"role": role, "content": f"Worked example {n}: a $4 coffee and a $9 sandwich. " * 6}
    for n in range(4)
    for role in ("user", "assistant")
]
CALL_TIME = datetime(2027, 1, 1, tzinfo=UTC)


def sample_study(size=80):
    """Return deterministic results for each of `DESIGNS` on `size` cases."""
    rng = random.Random(0)
    cases = [
        Case(
            id=f"case-{n:03}",
            input=f"Taxi yesterday ${n}, and lunch for $12",
            expected={"total": n + 12},
            tags=[TAGS[n % len(TAGS)]],
        )
        for n in range(size)
    ]
    runs = [_make_trial(name, case, rng) for name in DESIGNS for case in cases]
    study = Results("sample-model", None, list(DESIGNS), cases, runs, Spending(1, 1))
    return study.priced_as("gpt-6-luna")


def make_grid_study(size=20):
    """Return results for 15 variants whose long names differ only at the end."""
    source = sample_study(size)
    names = {
        f"retrieval=hybrid, prompt={design[:8]}, example_count={count}": design
        for design in DESIGNS
        for count in (0, 4, 8)
    }
    rng = random.Random(1)
    runs = [
        replace(_make_trial(design, case, rng), variant=name)
        for name, design in names.items()
        for case in source.cases
    ]
    return replace(source, variants=list(names), runs=runs)


def _make_trial(variant, case, rng):
    calls, tokens, seconds_per_call, completion = DESIGNS[variant]
    passed = rng.random() < completion
    output = case.expected if passed else {"total": 12}
    spans = []
    elapsed = 0.001
    messages = [*PROMPT_PREFIX, {"role": "user", "content": case.input}]
    for step in range(calls):
        is_last = step == calls - 1
        reply = {
            "role": "assistant",
            "content": str(output) if is_last else 'add {"a": 1, "b": 12}',
        }
        span = Span("model", variant, id=len(spans), start=elapsed, at=CALL_TIME, live=False)
        span.messages = messages
        span.output = {"message": reply}
        span.usage = Usage(tokens + 20 * step, 35, cached=tokens * 4 // 5)
        span.seconds = seconds_per_call * rng.uniform(0.6, 1.5)
        elapsed += span.seconds
        spans.append(span)
        if not is_last:
            arguments = {"a": 1, "b": 12}
            spans.append(
                Span("tool", "add", "model", len(spans), None, elapsed, input=arguments, output=13)
            )
            messages = [*messages, reply, {"role": "tool", "content": '{"data": 13}'}]
    return Trial(variant, case.id, 0, Trace("", spans), "ok", passed, output, latency=elapsed)
