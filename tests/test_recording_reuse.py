"""Recorded results are never stale, and are never paid for twice."""

import asyncio
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from helpers import asks, make_cases, run_single_trial, write_notebook
from stub import Stub, get_last_message, make_error, make_reply

from agentlab import Case, Model, ReplayMiss, Tools, compare, tool
from agentlab.captures import digest_captures
from agentlab.cli import main
from agentlab.models import local
from agentlab.models.address import Address
from agentlab.replay.recording import Recording, to_file_name

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def numbering_stub(stub):
    """A server that never gives the same reply twice."""
    numbers = count()
    stub.script(lambda request: f"{get_last_message(request)} #{next(numbers)}")
    return stub


async def get_outputs(variants, model, study_cases=None, **options):
    results = await compare(variants, study_cases or make_cases(), model=model, **options)
    return results.trials.output.tolist()


async def ask_twice(run, question):
    return await run.ask(await run.ask(question))


def record_call(function, *args):
    return {"v": lambda run, _: run.recorded(function, *args)}


def convert_to_format_1(directory):
    for path in Path(directory).rglob("*.jsonl"):
        cleared_fields = {"source": "", "case_digest": ""}
        lines = [
            row.model_copy(update=cleared_fields).to_line() for row in Recording(path).rows.values()
        ]
        path.write_bytes(b'{"format":1}\n' + b"".join(lines))


async def test_two_servers_share_a_directory(numbering_stub):
    other = Stub()
    other.script("other")
    models = [numbering_stub.model(), other.model()] * 2
    outputs = [await get_outputs([asks], model, recording="rec") for model in models]
    other.stop()
    assert outputs == [["question 0 #0"], ["other"]] * 2 and len(other.requests) == 1
    with pytest.raises(ReplayMiss, match="another base_url"):
        await get_outputs([asks], Model(models[0].name), recording="rec", mode="replay")


async def test_format_2_replays_without_a_base_url():
    options = {"recording": FORMATS / "recording-2", "mode": "replay"}
    assert await get_outputs([asks], Model("scripted"), **options) == ["ok"]


async def test_captured_values_invalidate_but_own_counters_do_not(stub):
    settings = {"limit": 1, "calls": 0}
    log = []

    def read_limit():
        settings["calls"] += 1
        log.append("called")
        return settings["limit"]

    for limit in (1, 1, 2, 1):
        settings["limit"] = limit
        assert await get_outputs(record_call(read_limit), stub.model()) == [limit]
    assert len(log) == 2


async def test_state_that_is_mutated_through_an_alias_does_not_invalidate(stub):
    counts = Counter()

    def increment():
        alias = counts
        alias["calls"] += 1
        return alias["calls"]

    for mode in ("record", "record", "replay"):
        assert await get_outputs(record_call(increment), stub.model(), mode=mode) == [1]


async def test_an_instances_attributes_and_plain_arguments_invalidate(stub):
    class Policy:
        def __init__(self, limit):
            self.limit = limit
            self.calls = 0

        def read_limit(self):
            self.calls += 1
            return self.limit

    policy = Policy(1)
    for limit in (1, 1, 2):
        policy.limit = limit
        assert await get_outputs(record_call(policy.read_limit), stub.model()) == [limit]
        variants = record_call(lambda given: given.limit, Policy(limit))
        assert await get_outputs(variants, stub.model()) == [limit]
    assert policy.calls == 2


async def test_recorded_tool_failure_is_reused_until_its_code_changes(stub):
    calls = []

    def make_variant(function):
        async def call_tool(run, _):
            return (await Tools(tool(function, recorded=True)).call(run, "look", {})).success

        return [call_tool]

    def look():
        calls.append(1)
        return 1 / (len(calls) - 1)

    for _ in range(2):
        assert await get_outputs(make_variant(look), stub.model()) == [False]

    def look():
        return 1

    assert await get_outputs(make_variant(look), stub.model()) == [True]


async def test_setups_with_different_closures_keep_their_own_rows(numbering_stub):
    def make_variant(size):
        async def build_index(run):
            return [await run.recorded(lambda: size), await run.ask("index")]

        return lambda run, _: run.shared(build_index)

    variants = {"small": make_variant(1), "large": make_variant(2)}
    live = await get_outputs(variants, numbering_stub.model())
    assert [size for size, _ in live] == [1, 2]
    assert await get_outputs(variants, numbering_stub.model(), mode="replay") == live


def test_the_digest_covers_captured_containers_and_dataclasses():
    @dataclass
    class Settings:
        delays: list

    settings = Settings([1])
    before = digest_captures(lambda: settings.delays, with_code=False)
    settings.delays[0] = 2
    assert digest_captures(lambda: settings.delays, with_code=False) != before


@pytest.mark.parametrize("mode", ["record", "replay"])
async def test_renamed_variants_adopt_separate_samples(numbering_stub, mode):
    model = numbering_stub.model()
    options = {"repeats": 2, "concurrency": 1}
    live = await get_outputs({"a": ask_twice, "b": ask_twice}, model, **options)
    renamed = {"y": ask_twice, "x": ask_twice}
    assert await get_outputs(renamed, model, mode=mode, **options) == live
    assert len(numbering_stub.requests) == 8


async def test_variants_of_one_comparison_never_share_a_sample(numbering_stub):
    model = numbering_stub.model()
    assert await get_outputs({"a": asks}, model) == await get_outputs({"b": asks}, model)
    for mode in ("record", "replay"):
        outputs = await get_outputs(dict.fromkeys("abc", asks), model, mode=mode)
        assert len(set(outputs)) == 3


async def test_renumbered_cases_adopt_their_rows(numbering_stub):
    def number_cases(inputs):
        return [Case(id=index, input=text) for index, text in enumerate(inputs)]

    live = await get_outputs([ask_twice], numbering_stub.model(), number_cases("aab"))
    for mode in ("record", "replay"):
        outputs = await get_outputs(
            [ask_twice], numbering_stub.model(), number_cases("xaab"), mode=mode
        )
        assert sorted(outputs[1:]) == sorted(live)
    assert len(numbering_stub.requests) == 8


async def test_an_unused_default_model_can_change(numbering_stub):
    used_model = numbering_stub.model("used")
    variants = {"v": lambda run, question: run.using(used_model).ask(question)}
    for default in (used_model, numbering_stub.model("first"), Model("second")):
        assert await get_outputs(variants, default) == ["question 0 #0"]


async def test_fresh_keeps_another_studys_rows(numbering_stub):
    live = await get_outputs({"v": ask_twice}, numbering_stub.model())
    await get_outputs({"v": asks}, numbering_stub.model(), [Case(id="c0", input="x")], mode="fresh")
    assert await get_outputs({"v": ask_twice}, numbering_stub.model(), mode="replay") == live


async def test_an_interrupted_fresh_run_replaces_nothing(numbering_stub):
    live = await get_outputs({"v": ask_twice}, numbering_stub.model())

    async def ask_then_interrupt(run, question):
        await run.ask(question)
        task.cancel()
        await asyncio.sleep(60)

    task = asyncio.create_task(
        get_outputs({"v": ask_then_interrupt}, numbering_stub.model(), mode="fresh")
    )
    with suppress(asyncio.CancelledError):
        await task
    assert await get_outputs({"v": ask_twice}, numbering_stub.model(), mode="replay") == live


async def test_a_rejected_request_is_not_retried(stub):
    stub.script(make_error(400), "ok")
    assert [(await run_single_trial(asks, stub.model())).status for _ in range(2)] == [
        "bad_request"
    ] * 2


async def test_a_format_1_file_is_never_rewritten(stub):
    directory = Path(shutil.copytree(FORMATS / "recording-1", "rec"))
    before = {path: path.read_bytes() for path in directory.rglob("*.jsonl")}
    for mode in ("record", "fresh", "replay"):
        assert await get_outputs({"typed": asks}, stub.model(), recording="rec", mode=mode) == [
            "ok"
        ]
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize(("finish_reason", "request_count"), [("stop", 1), ("length", 2)])
async def test_a_format_1_row_matches_max_tokens_that_was_clamped(
    stub, finish_reason, request_count
):
    stub.script(make_reply("ok"))
    await get_outputs({"v": asks}, stub.model(), recording="rec")
    convert_to_format_1("rec")
    (path,) = Path("rec").rglob("*.jsonl")
    path.write_text(path.read_text().replace('"stop"', f'"{finish_reason}"'))
    variants = {"v": lambda run, question: run.ask(question, max_tokens=9000)}
    await get_outputs(variants, stub.model(), recording="rec")
    assert len(stub.requests) == request_count


async def test_windows_device_names_are_escaped_and_old_files_are_found(stub):
    assert [to_file_name(name)[0] for name in ("con", "nul.judge", "com1", "console")] == list(
        "___c"
    )
    await get_outputs({"con": asks}, stub.model(), recording="rec")
    (path,) = Path("rec").rglob("*.jsonl")
    path.rename(path.with_name("con.jsonl"))
    assert await get_outputs({"con": asks}, stub.model(), recording="rec", mode="replay") == ["ok"]


@pytest.mark.slow
async def test_prune_keeps_other_notebooks_rows_and_the_originals_of_adopted_rows(stub):
    variants = dict.fromkeys(["common", "old_name", "not_run"], asks)
    await get_outputs(variants, stub.model(), make_cases(2), recording="rec")
    await get_outputs({"moved": asks}, stub.model(), [Case(id="z", input="z")], recording="rec")
    source = f"""
        from agentlab import Case, Model, compare
        model = Model("scripted", base_url={stub.url!r})
        variants = dict.fromkeys(["common", "new_name"], lambda run, text: run.ask(text))
        await compare(variants, [Case(id="c0", input="question 0")], model=model, recording="rec")
        moved = dict(moved=variants["common"])
        await compare(moved, [Case(id="y", input="z")], model=model, recording="rec")
    """
    notebook = write_notebook("first.ipynb", source)
    write_notebook("second.ipynb", 'await compare([common], cases, recording="rec")')
    assert await asyncio.to_thread(main, ["prune", notebook]) == 0
    rows = [row for path in Path("rec").rglob("*.jsonl") for row in Recording(path).rows.values()]
    assert sum(row.is_reply for row in rows) == 7


def test_lambdas_on_one_line_have_different_digests():
    strict, lenient = (lambda output: output < 15), (lambda output: output <= 22)
    assert digest_captures(strict) != digest_captures(lenient)


@pytest.mark.parametrize(("temperature", "request_count"), [(0, 1), (1, 2)])
async def test_a_greedy_embedded_reply_stays_shared(stub, monkeypatch, temperature, request_count):
    monkeypatch.setattr(local, "serve_weights", lambda weights: Address(stub.url, "key"))
    model = Model("local", temperature=temperature)
    for names in ("a", "b", "ab"):
        results = await compare(dict.fromkeys(names, asks), make_cases(), model=model)
    assert len(stub.requests) == request_count
    assert results.trials["input_tokens"].tolist() == [90, 90]
