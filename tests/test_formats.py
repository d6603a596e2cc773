"""Compatibility with the files of earlier versions. Never regenerate these fixtures."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, Sum, add, make_agent, make_cases
from stub import get_last_message, make_tool_reply

from agentlab import Results, compare, start, tool
from agentlab.trace import Span, Trace

FORMATS = ROOT / "tests/formats"


async def test_format_1_results_load_and_the_recording_replays(stub):
    saved = Results.load(FORMATS / "results-1.json")
    assert [span.name for span in saved.runs[0].trace.spans] == ["react", "add", "react"]
    options = {"recording": FORMATS / "recording-1", "mode": "replay"}
    replayed = await compare([make_agent(add)], make_cases(), model=stub.model(), **options)
    assert replayed.summary()["tokens"].tolist() == saved.summary()["tokens"].tolist() == [200]
    assert replayed.check(saved)


@pytest.mark.parametrize("version", [1, 2])
async def test_a_journal_that_waits_for_approval_resumes(stub, version):
    journal = shutil.copy(FORMATS / f"journal-{version}.jsonl", ".")
    variant = make_agent(tool(add, confirm=True))
    job = await start(variant, "question 0", model=stub.model(), journal=journal)
    assert (job.question.text, stub.requests) == ('Allow add({"a": 1, "b": 2})?', [])
    await job.answer(True)
    (request,) = stub.requests
    assert (job.output, get_last_message(request)) == ("ok", '{"success": true, "data": 3}')


@pytest.mark.parametrize("version", [1, 2])
async def test_a_baseline_still_gates(stub, version):
    for steps, passes in ((1, True), (2, False)):
        stub.script(*[make_tool_reply("add", {"a": n, "b": 2}) for n in range(steps)], "ok")
        results = await compare([make_agent(add)], make_cases(), model=stub.model(), mode="fresh")
        assert bool(results.check(FORMATS / f"baseline-{version}.json")) == passes


async def test_a_reply_of_the_responses_api_replays_with_its_note(stub):
    async def typed(run, question):
        return await run.ask(question, Sum)

    options = {"recording": FORMATS / "recording-1", "mode": "replay"}
    results = await compare([typed], make_cases(), model=stub.model(api="responses"), **options)
    (call,) = results.runs[0].trace.calls
    assert (results.runs[0].output, call.usage.input) == ({"a": 1, "b": 2}, 90)
    assert call.output["message"]["output_items"][0]["type"] == "reasoning"
    assert call.notes == ["this server takes no such json_schema: asked through JSON mode"]


def test_format_2_results_load_with_inputs_and_messages():
    (trial,) = Results.load(FORMATS / "results-2.json").runs
    first, tool_call, second = trial.trace.spans
    assert (tool_call.input, trial.passed) == ({"a": 1, "b": 2}, True)
    assert second.messages[:-2] == first.messages
    assert [message["role"] for message in second.messages[-3:]] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(
    ("stored", "status", "passed"),
    [
        ({"status": "endpoint_error", "error": "HTTP 503: busy"}, "endpoint_error", None),
        ({"status": "endpoint_error", "error": "HTTP 400: too long"}, "bad_request", False),
        ({"reason": "grader error: KeyError: 'total'"}, "grader_error", None),
        ({"status": "timeout"}, "timeout", False),
    ],
)
def test_format_1_infrastructure_failures_are_excluded(stored, status, passed):
    data = json.loads((FORMATS / "results-1.json").read_text())
    data["runs"][0] |= {"passed": False, **stored}
    Path("old.json").write_text(json.dumps(data))
    (trial,) = Results.load("old.json").runs
    assert (trial.status, trial.passed) == (status, passed)


def save_spans(spans):
    results = Results.load(FORMATS / "results-2.json")
    runs = [replace(results.runs[0], trace=Trace("", spans))]
    replace(results, runs=runs).save("saved.json")
    return Path("saved.json").stat().st_size


def test_a_conversation_is_saved_and_loaded_in_linear_space():
    def measure_bytes(turn_count):
        messages = [{"role": "user", "content": f"Q{n}"} for n in range(turn_count)]
        spans = [Span("model", "chat", messages=messages[: n + 1]) for n in range(turn_count)]
        file_bytes = save_spans(spans)
        tracemalloc.start()
        loaded = Results.load("saved.json")
        memory_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert loaded.runs[0].trace.spans == spans
        return file_bytes, memory_bytes

    for small, large in zip(measure_bytes(100), measure_bytes(1_000), strict=True):
        assert large < 12 * small


def test_an_unchanged_state_field_is_saved_once():
    states = [{"step": n, "files": [{"text": "word " * 40_000}]} for n in range(51)]
    spans = [Span("step", "count", input=states[n], output=states[n + 1]) for n in range(50)]
    assert save_spans(spans) < 250_000
    assert Results.load("saved.json").runs[0].trace.spans == spans
