"""Crashes, merges, full disks and unusual names lead to a correct result or a clear error."""

import asyncio
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from helpers import asks, get_recording_path, make_agent, make_cases, read_recorded_calls
from pandas.testing import assert_frame_equal
from stub import Answer, get_last_message, make_error, make_reply, make_tool_reply

from agentlab import Case, Results, StudyError, compare, start, tool
from agentlab.cli import main
from agentlab.replay.recording import Recording

KILL_COUNT = 2


def run_python(source, *args):
    return subprocess.Popen(
        [sys.executable, "-c", source, *args], stdout=subprocess.PIPE, text=True
    )


async def run_study(stub, count, **options):
    return await compare([asks], make_cases(count), model=stub.model(), recording="rec", **options)


JOB_SCRIPT = """
import asyncio, sys
from agentlab import Model, Tools, start
def pay(n: int):
    with open("ledger", "a") as ledger:
        print(n, file=ledger)
async def pays(run, _):
    for n in range(40):
        await asyncio.gather(run.ask(n), Tools(pay).call(run, "pay", {"n": n}))
async def main():
    job = await start(pays, 1, model=Model("m", base_url=sys.argv[1]), journal="job.jsonl")
    while job.question:
        await job.answer(str(job.trace.tool_calls[-1].input["n"]) in open("ledger").read().split())
    print(job.status)
asyncio.run(main())
"""


def test_killed_job_executes_each_write_once(stub):
    rng = random.Random(0)
    Path("ledger").touch()
    for _ in range(KILL_COUNT):
        with run_python(JOB_SCRIPT, stub.url) as process:
            target_request_count = len(stub.requests) + rng.randint(1, 3)
            while len(stub.requests) < target_request_count and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
        assert process.returncode <= 0
    assert run_python(JOB_SCRIPT, stub.url).communicate()[0] == "ok\n"
    assert Path("ledger").read_text().split() == list(map(str, range(40)))
    assert len(stub.requests) <= 40 + KILL_COUNT


async def test_a_job_resumes_with_a_question_beside_a_stored_reply(stub):
    async def ask_model_and_human(run, _):
        return await asyncio.gather(run.ask("?"), run.human("Well?"))

    model = stub.model()
    await model.get_endpoint()  # so that the call is made before the question is asked
    for _ in range(2):
        job = await asyncio.wait_for(
            start(ask_model_and_human, 1, model=model, journal="job.jsonl"), 60
        )
        assert job.status == "waiting"
    assert (await job.answer("yes")).output == ["ok", "yes"] and len(stub.requests) == 1


def run_git(*args):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *args]
    return subprocess.run(command, capture_output=True).returncode


@pytest.mark.parametrize("style", ["merge", "diff3"])
async def test_both_sides_of_a_merge_conflict_are_kept(stub, style):
    async def record_on_branch(name, reply, ids, start):
        run_git("checkout", "-b", name, *start)
        stub.script(reply)
        await compare([asks], [make_cases(3)[n] for n in ids], mode="fresh", **options)
        assert run_git("add", "rec/*.jsonl") == run_git("commit", "-m", name) == 0

    options = {"model": stub.model(), "recording": "rec"}
    run_git("init")
    run_git("config", "core.autocrlf", "true")
    await record_on_branch("base", "old", [0], [])
    await record_on_branch("theirs", "theirs", [2], ["base"])
    await record_on_branch("ours", "ours", [0, 1], ["base"])
    await record_on_branch("again", "theirs", [0], ["theirs"])
    assert run_git("-c", f"merge.conflictStyle={style}", "merge", "ours") == 1
    assert b"=======\r\n" in get_recording_path().read_bytes()
    assert list((await run_study(stub, 3, mode="replay")).trials.output) == [
        "ours",
        "ours",
        "theirs",
    ]
    assert (await run_study(stub, 4)).spent.calls == 1
    assert len(read_recorded_calls()) == 4  # The conflict markers were removed.


async def test_truncated_middle_line_repeats_one_call(stub):
    await run_study(stub, 3)
    lines = get_recording_path().read_bytes().splitlines(keepends=True)
    get_recording_path().write_bytes(b"".join([*lines[:2], lines[2][:40], *lines[3:]]))
    assert (await run_study(stub, 3)).spent.calls == 1 and len(read_recorded_calls()) == 3


async def test_concurrent_writers_preserve_all_rows(stub):
    await run_study(stub, 3)
    path = get_recording_path()
    first, second, third = (row for row in Recording(path).rows.values() if row.is_reply)
    path.unlink()
    killed_writer, failing_writer = (
        Recording.open_variant(Path("rec"), "scripted", "asks") for _ in range(2)
    )
    killed_writer.add(first)
    stale_content = path.read_bytes()
    killed_writer.add(second)
    Path("draft").write_bytes(stale_content)
    Path("draft").replace(path)  # The other process completes its rewrite.
    killed_writer.add(third)
    failing_writer.add(
        first.model_copy(update={"status": "endpoint_timeout", "error": "No.", "usage": None})
    )
    failing_writer.close()
    assert (await run_study(stub, 3, mode="replay")).trials.passed.all()


async def test_fresh_run_preserves_concurrently_recorded_calls(stub):
    async def world():
        await compare({"asks": lambda run, _: run.ask("other")}, make_cases(), **options)

    options = {"model": stub.model(), "recording": "rec"}
    await compare([asks], make_cases(), mode="fresh", world=world, **options)
    assert len(read_recorded_calls()) == 2


FULL_DISK_SCRIPT = """
import asyncio, sys
from resource import RLIM_INFINITY, RLIMIT_FSIZE, setrlimit
from agentlab import Case, Model, StudyError, compare
async def twice(run, question):
    return await run.ask(await run.ask(question))
cases = [Case(id=n, input=n) for n in range(30)]
for room in (2000, 2000, RLIM_INFINITY):
    setrlimit(RLIMIT_FSIZE, (room, RLIM_INFINITY))
    try:
        asyncio.run(compare([twice], cases, model=Model("m", sys.argv[1]), recording="rec"))
    except StudyError as error:
        print(error)
"""


def test_replies_are_retained_when_the_disk_is_full(stub):
    rng = random.Random(0)
    stub.script(
        lambda request: make_reply(f"{get_last_message(request)}!", delay=rng.uniform(0, 0.05))
    )
    first, second = run_python(FULL_DISK_SCRIPT, stub.url).communicate()[0].splitlines()
    assert "File too large" in first and "only in memory" in first and second == first
    assert len(read_recorded_calls()) == len(stub.requests) == 60


async def test_read_only_directory_replays_and_rejects_new_calls(stub, monkeypatch):
    def deny_writes(original_open):  # File permissions do not restrict root.
        def open_read_only(path, *args, **options):
            if "rec" in Path(path).parts and options.get("mode") != "rb":
                raise PermissionError(13, "Permission denied")
            return original_open(path, *args, **options)

        return open_read_only

    await run_study(stub, 2)
    monkeypatch.setattr(os, "open", deny_writes(os.open))
    monkeypatch.setattr(Path, "open", deny_writes(Path.open))
    for mode in ("replay", "record"):
        assert (await run_study(stub, 2, mode=mode)).trials.passed.all()
    with pytest.raises(StudyError, match=r"Cannot write the recording.*Permission denied"):
        await run_study(stub, 3)
    assert len(stub.requests) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"format":2', '"format":3'), "format 3.*Upgrade"),
        (lambda text: text + "=======\n", "Line 4"),
        (lambda text: text.replace("}\n", "\n", 2).replace("\n", "}\n", 1), "Line 2"),
    ],
)
async def test_newer_or_corrupt_journal_is_rejected(stub, damage, message):
    await start(asks, "?", model=stub.model(), journal=(path := Path("job.jsonl")))
    path.write_text(damaged := damage(path.read_text()))
    with pytest.raises(StudyError, match=message):
        await start(asks, "?", model=stub.model(), journal=path)
    assert path.read_text() == damaged


async def test_newer_baseline_format_is_rejected(stub, capsys):
    (await run_study(stub, 1)).save("now.json")
    Path("new.json").write_text('{"format": 3}')
    assert main(["check", "now.json", "--baseline", "new.json"]) == 1
    assert "Upgrade agentlab" in capsys.readouterr().err


NAMES = [
    "a/b",
    "..\\..",
    "北京",
    "مرحبا",
    "a\0b",
    "a\0c",
    "x" * 5000,
    "two\nlines",
    "<b>",
    "NA",
    "con",
]


async def test_unusual_names_work_in_recordings_reports_and_the_gate(stub):
    variants = dict.fromkeys(NAMES, asks)
    cases = [Case(id=name, input="?", tags=[name]) for name in NAMES]
    live = await compare(variants, cases, model=stub.model(), recording="rec")
    replayed = await compare(variants, cases, model=stub.model(), recording="rec", mode="replay")
    assert_frame_equal(replayed.trials, live.trials)
    assert live.summary()["cases"].to_dict() == dict.fromkeys(NAMES, len(NAMES))
    live.report("report.html")
    live.to_csv("trials.csv")
    with Path("trials.csv").open(newline="", encoding="utf-8") as file:
        rows = {(row["variant"], row["case"]) for row in csv.DictReader(file)}
    assert rows == {(variant, case) for variant in NAMES for case in NAMES}
    live.save("now.json")
    live.save_baseline("before.json")
    assert main(["check", "now.json", "--baseline", "before.json"]) == 0


@pytest.mark.parametrize("recorded", [False, True])
async def test_large_result_is_stored_in_full_and_truncated_for_display(stub, recorded):
    def dump() -> str:
        return "x" * 50_000_000

    stub.script(make_tool_reply("dump", {}), "ok")
    results = await compare(
        [make_agent(tool(dump, recorded=recorded))], make_cases(), model=stub.model()
    )
    assert results.trials.passed[0] and len(json.dumps(stub.requests[1])) < 100_000
    results.save("saved.json")
    assert Results.load("saved.json").runs[0].trace.tool_calls[0].output == dump()
    results.report("report.html")
    assert Path("report.html").stat().st_size < 10_000_000


async def test_transient_request_failures_do_not_change_results(stub):
    rng = random.Random(0)
    reply_counts = Counter()
    faults = [make_error(429, retry_after_ms=1), make_error(500), Answer(b"", 0), Answer(b"<html>")]

    def respond_with_faults(request):
        if rng.random() < 0.2:
            return rng.choice(faults)
        reply_counts[get_last_message(request)] += 1
        return make_reply(get_last_message(request) + "!")

    async def ask_twice(run, question):
        return await run.ask(await run.ask(question))

    stub.script(respond_with_faults)
    options = {"model": stub.model(retries=12), "concurrency": 64}
    live = await compare([ask_twice], make_cases(128), **options)
    assert list(live.trials.output) == [f"question {n}!!" for n in range(128)]
    assert set(reply_counts.values()) == {1} and live.spent.tokens == stub.billed == 25_600
    replayed = await compare([ask_twice], make_cases(128), mode="replay", **options)
    assert_frame_equal(replayed.trials, live.trials, check_exact=True)
