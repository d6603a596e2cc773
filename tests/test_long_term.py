import asyncio
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from helpers import ROOT, make_cases, run_single_trial

from agentlab import Model, Tools, compare, start
from agentlab.flows import shadow
from agentlab.memory import LongTerm, StoreError, count_tokens, encryption, minilm, render


def open_memory(**options):
    return LongTerm("store/memory.db", **{"embed": None} | options)


async def recall_texts(memory, query, user="ann", **options):
    return [recalled.text for recalled in await memory.recall(user, query, **options)]


def read_all_files(directory="."):
    return b"".join(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file())


@pytest.fixture(params=[None, pytest.param(minilm, marks=pytest.mark.slow)], ids=["words", "both"])
def memory(request):
    with open_memory(embed=request.param) as store:
        yield store


@pytest.mark.parametrize(
    ("facts", "query"),
    [
        (["I went running daily", "I own a red car"], "how often do I run?"),
        (["我住在北京，喜欢烤鸭", "我的猫叫咪咪", "东北很冷"], "北京"),
        (["我的猫叫咪咪", "我住在北京"], "猫"),
        (["My café is on Rue Neuve", "My gym is on Main Street"], 'CAFE" OR -* NEAR(?'),
        (["My name is Ann", "My dog's name is Rex"], "What is my name?"),
        (["I live in San Francisco", "My sister lives in Porto"], "Where do I live?"),
        (["My dog is called Rex", "My cat is called Tom"], "What is my dog called?"),
    ],
)
async def test_search_finds_the_first_fact(memory, facts, query):
    await memory.remember("ann", facts)
    assert (await recall_texts(memory, query))[0] == facts[0]


@pytest.mark.parametrize(
    ("old", "new", "query"),
    [
        ("I live in Oslo", "I live in Porto now", "Where do I live?"),
        ("I live in New York", "These days I live in San Francisco Bay", "Where do I live?"),
        ("I work at Google as an engineer", "I now work for Stripe", "Where do I work?"),
        ("我住在北京", "我现在住在上海", "我住在哪里？"),
    ],
)
async def test_a_newer_fact_outranks_a_similar_older_one_and_both_stay(memory, old, new, query):
    await memory.remember("ann", old)
    await memory.remember("ann", new)
    assert await recall_texts(memory, query) == [new, old]
    assert (await recall_texts(memory, old))[0] == old


async def test_topic_retains_only_its_newest_fact(memory):
    await memory.remember("ann", "Oslo", topic="home")
    await memory.remember("ann", "Porto", topic="Home")
    await memory.remember("ann", "Bergen", topic="home", at=datetime(2001, 1, 1))
    await memory.remember("ann", "Porto", topic="birthplace")
    assert [(m.topic, m.text) for m in await memory.all("ann")] == [
        ("home", "Porto"),
        ("birthplace", "Porto"),
    ]
    assert "Oslo" not in await recall_texts(memory, "home Oslo")


async def test_recall_isolates_users_and_returns_five_results(memory):
    await memory.remember("ann", [f"note {n}" for n in range(9)] + ["note 1"])
    await memory.remember("bob", "a note of his")
    assert len(await recall_texts(memory, "note")) == 5 and len(await memory.all("ann")) == 9
    assert await recall_texts(memory, "note", "bob") == ["a note of his"]
    assert await recall_texts(memory, "note", "%") == await recall_texts(memory, " ") == []


@pytest.mark.slow
async def test_embeddings_match_without_keyword_overlap():
    memory = LongTerm("memory.db")
    await memory.remember("ann", ["I am allergic to peanuts", "My train leaves at noon"])
    assert (await recall_texts(memory, "Which foods should be avoided?"))[
        0
    ] == "I am allergic to peanuts"


async def test_vectors_are_cached_per_embedding_function():
    embedded_texts = []

    def make_embedder(letter):
        async def embed(batch):
            embedded_texts.extend(batch)
            return [[text.count(letter), 0.1] for text in batch]

        return embed

    await open_memory().remember("ann", ["aaa", "eee"])
    for letter, query in ("aa", "aa", "ee"):
        assert (await recall_texts(open_memory(embed=make_embedder(letter)), query))[
            0
        ] == letter * 3
    assert embedded_texts.count("aaa") == 2
    with pytest.raises(ValueError, match="a vector of numbers for each"):
        await recall_texts(open_memory(embed=lambda batch: [1.0]), "a")


async def test_recency_affects_rank_and_render_respects_its_token_limit():
    memory = open_memory()
    now = datetime.now(UTC)
    await memory.remember("ann", "tea with lemon and mint", at=now)
    await memory.remember("ann", "tea after dinner parties", at=now - timedelta(days=900))
    recalled = await memory.recall("ann", "tea")
    assert recalled[0].at == now
    assert render(recalled[::-1], 99) == "- tea with lemon and mint\n- tea after dinner parties"
    assert render(recalled[::-1], 7) == "- tea after dinner parties"
    await memory.remember("ann", [f"tea {n} " + "茶" * 30 for n in range(5)])
    rendered = render(await memory.recall("ann", "tea 茶"), Model("local", context_tokens=400))
    assert 0 < count_tokens(rendered) <= 100


@pytest.mark.parametrize(
    ("first", "second", "promoted"),
    [
        ("I prefer window seats.", "As I said, I really prefer a window seat", True),
        ("I don't like olives", "I hate olives!", True),
        ("我喜欢喝茶。", "我很喜欢喝茶", True),
        ("I like C++", "I like C#", False),
        ("I never eat meat", "I never eat meat.", True),
        ("I like olives", "I don't like olives", False),
        ("I prefer tea over coffee", "I prefer coffee over tea", False),
        *[
            (text, text, False)
            for text in (
                "My sister prefers window seats",
                "My sister said: I love window seats",
                "I love that my wife likes jazz",
                "Maybe I like jazz",
                "I like jazz?",
                "I prefer decaf today",
                "Book a window seat",
                "他喜欢喝茶",
                "我爱人喜欢喝茶",
                "My sister: I love sushi",
                "I never got my refund",
            )
        ],
    ],
)
async def test_preference_requires_two_explicit_statements(first, second, promoted):
    assert not await open_memory().observe("ann", first, conversation=1)
    assert not await open_memory().observe("ann", first, conversation=1)
    assert await open_memory().all("ann") == []
    assert await open_memory().observe("ann", second, conversation=2) == promoted
    assert len(await open_memory().all("ann")) == promoted


async def test_single_statement_does_not_restore_a_replaced_preference():
    memory = open_memory()
    for n, drink in enumerate(["tea", "tea", "coffee", "coffee", "tea"]):
        await memory.observe("ann", f"I prefer {drink}! Remark {n}.", conversation=n, topic="drink")
    assert await recall_texts(memory, "drink") == ["I prefer coffee!"]


async def test_store_is_encrypted_and_its_key_is_stored_separately(memory):
    await memory.remember("annabel", "My passport is xylophone", topic="papers")
    await memory.observe("annabel", "I love zeppelins", conversation="chat-one")
    await recall_texts(memory, "passport", "annabel")
    for word in ("annabel", "xylophon", "papers", "zeppelin", "chat-one"):
        assert word.encode() not in read_all_files()
    assert [path.name for path in Path("store").iterdir()] == ["memory.db"]
    assert (
        encryption.get_key_path().stat().st_mode & 0o777
        == memory.path.stat().st_mode & 0o777
        == 0o600
    )


async def test_wrong_or_missing_key_leaves_the_store_unmodified(monkeypatch):
    await open_memory(key="right").remember("ann", "tea")
    before = read_all_files()
    with pytest.raises(StoreError, match="not the key"):
        open_memory(key="wrong")
    with pytest.raises(StoreError, match="needs its key"):
        open_memory()
    assert read_all_files() == before
    monkeypatch.setenv("AGENTLAB_MEMORY_KEY", "right")
    assert await recall_texts(open_memory(), "tea") == ["tea"]


def execute_sql(statement, path="store/memory.db"):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


async def test_forget_erases_records_from_the_file_and_other_readers(memory):
    other = open_memory()
    for n in range(40):
        await memory.remember("bob" if n % 2 else "ann", f"note {n} " * (n + 1))
    assert await recall_texts(memory, "note") and await recall_texts(other, "note")
    deleted_rows = execute_sql(
        "SELECT owner, records.sealed, vectors.sealed FROM records "
        "LEFT JOIN vectors ON record = id WHERE id % 2"
    )
    await memory.forget("ann")
    disk_bytes = read_all_files()
    assert not any(blob[-16:] in disk_bytes for row in deleted_rows for blob in row if blob)
    await memory.remember("ann", "a new note")
    assert await recall_texts(other, "note") == ["a new note"] and len(await other.all("bob")) == 20


async def test_invalid_files_are_rejected_and_not_modified():
    Path("notes.txt").write_text("my notes " * 200)
    execute_sql("CREATE TABLE mine (x)", "other.db")
    await open_memory().remember("ann", "tea")
    execute_sql("UPDATE records SET sealed = zeroblob(40)")
    with pytest.raises(StoreError, match="damaged"):
        await recall_texts(open_memory(), "tea")
    execute_sql("PRAGMA user_version = 2")
    before = read_all_files()
    for path, problem in [
        ("notes.txt", "not a database"),
        ("other.db", "some other database"),
        ("store/memory.db", "format 2. Upgrade"),
    ]:
        with pytest.raises(StoreError, match=problem):
            LongTerm(path)
    assert read_all_files() == before


async def test_a_store_of_format_1_opens():
    shutil.copy(ROOT / "tests/formats/memory-1.db", "old.db")
    memory = LongTerm("old.db", key="fixture", embed=None)
    assert await recall_texts(memory, "live") == ["I live in Porto"]
    assert await memory.observe("ann", "I like tea", conversation="second")


WRITER = """
import asyncio, itertools, sys
from agentlab.memory import LongTerm
async def main():
    memory = LongTerm("store/memory.db", key="shared", embed=None)
    for n in itertools.count():
        await memory.remember("ann", f"{sys.argv[1]} {n}")
        print(f"{sys.argv[1]} {n}", flush=True)
asyncio.run(main())
"""


@pytest.mark.slow
async def test_committed_writes_of_two_processes_survive_a_kill():
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, name], stdout=subprocess.PIPE, text=True)
        for name in "ab"
    ]
    confirmed = []
    for writer in writers:
        with writer:
            confirmed += [writer.stdout.readline().strip() for _ in range(40)]
            writer.kill()
    assert {*confirmed} <= {
        recalled.text for recalled in await open_memory(key="shared").all("ann")
    }


@pytest.mark.parametrize("kind", ["async", "thread", "reopened", "tool"])
async def test_trials_see_the_file_and_their_own_writes_only(stub, kind):
    memory = open_memory()
    await memory.remember("ann", "question from before")

    async def work(run, question):
        store = open_memory() if kind == "reopened" else memory
        await store.remember("ann", question)
        await asyncio.sleep(0.01)
        recalled = await recall_texts(memory, "question")
        await store.forget("ann")
        return sorted(recalled) == [question, "question from before"] and not await memory.all(
            "ann"
        )

    async def by_tool(run, question):
        async def act() -> bool:
            return await work(None, question)

        return (await Tools(act).call(run, "act")).data

    variant = {"thread": lambda *args: asyncio.run(work(*args)), "tool": by_tool}.get(kind, work)
    results = await compare([variant], make_cases(4, True), model=stub.model())
    assert results.trials["passed"].all()
    assert await recall_texts(open_memory(), "question") == ["question from before"]


async def test_a_replay_needs_no_embeddings_and_the_recording_holds_no_text(stub):
    available = [True]

    def embed(batch):
        assert available
        return [[len(text), 1] for text in batch]

    for mode in ("record", "replay"):
        memory = LongTerm(embed=embed)
        await memory.remember("annabel", ["xylophone", "zeppelin"])

        async def variant(run, question, memory=memory):
            return await run.ask(render(await memory.recall("annabel", "zeppelins"), run.model))

        assert (await run_single_trial(variant, stub.model(), recording="rec", mode=mode)).passed
        available.clear()
    assert len(stub.requests) == 1
    assert not any(word in read_all_files() for word in (b"xylo", b"zeppelin", b"annabel"))


async def test_parallel_writes_replay(stub):
    memory = open_memory()

    async def variant(run, question):
        await asyncio.gather(*(memory.remember("ann", f"note {n}") for n in range(10)))
        return await recall_texts(memory, "note")

    for mode in ("record", "replay"):
        results = await compare([variant], make_cases(20), model=stub.model(), mode=mode)
        assert results.runs[-1].output[0] == "note 9"


@pytest.mark.parametrize("path", [None, "memory.db"])
async def test_resumed_job_replays_its_original_reads(stub, path):
    async def variant(run, _):
        memory = LongTerm(path, embed=None)
        before = len(await memory.all("ann"))
        await memory.remember("ann", "tea")
        await run.human("Go on?")
        return before, await recall_texts(memory, "tea")

    for _ in range(2):
        job = await start(variant, "", model=stub.model(), journal="job.jsonl")
    assert (await job.answer("yes")).output == (0, ["tea"])


async def test_a_changed_store_is_searched_again(stub):
    memory = open_memory()

    async def variant(run, question):
        return await recall_texts(memory, "tea")

    assert (await run_single_trial(variant, stub.model())).output == []
    await memory.remember("ann", "tea")
    assert (await run_single_trial(variant, stub.model())).output == ["tea"]


async def test_a_job_writes_once_and_resumes_with_what_it_recalled(stub):
    memory = open_memory()
    await memory.remember("ann", "xylophone", topic="hobby")

    async def note_it(run, _):
        await memory.remember("ann", "by the shadow")

    async def variant(run, _):
        recalled = await recall_texts(memory, "hobby")
        await shadow(str, note_it)(run, await run.ask(recalled))
        await memory.forget("bob")
        await memory.remember("ann", "zeppelin", topic="hobby")
        return [*recalled, await run.human("Go on?")]

    job = await start(variant, "", model=stub.model(), journal="job.jsonl")
    await job.close()
    await memory.remember("bob", "since then")
    job = await start(variant, "", model=stub.model(), journal="job.jsonl")
    assert (await job.answer("yes")).output == ["xylophone", "yes"]
    assert [len(await memory.all(user)) for user in ("ann", "bob")] == [1, 1]
    assert not any(word in read_all_files() for word in (b"xylo", b"zeppelin"))
    await memory.forget("ann")
    job = await start(variant, "", model=stub.model(), journal="job.jsonl")
    assert job.output == ["xylophone", "yes"] and not await memory.all("ann")


@pytest.mark.parametrize(
    "given", [(None, "x"), ("ann", {"role": "user"}), ("ann", " "), ("ann", ["fine", 3])]
)
async def test_invalid_input_is_rejected_and_not_stored(given):
    with pytest.raises(ValueError, match="not "):
        await open_memory().remember(*given)
    assert await open_memory().all("ann") == []
