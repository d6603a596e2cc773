"""The audit, on generated logs whose patterns and savings are known."""

import ast
import json
import os
import re

import nbformat
import pytest
from generated_logs import LIBRARY_TOOLS, Log, build_library
from helpers import make_action
from public_data import tau_bench

from agentlab import Case, Price, Tools, audit_traces, compare, load_logs, react, tool
from agentlab.cli import main

PRICE = Price(input=1, output=4, cached=0.1)


@pytest.fixture
def write_logs(tmp_path):
    def write(build, count=40):
        rows = []
        for index in range(count):
            log = Log(index)
            build(log, index)
            rows.append(json.dumps(log.row))
        path = tmp_path / "calls.jsonl"
        path.write_text("\n".join(rows))
        return path

    return write


@pytest.fixture
def run_audit(write_logs):
    def run(build, read_only_tools=(), count=40):
        audit = audit_traces(load_logs(write_logs(build, count), price=PRICE), read_only_tools)
        for sketch in audit.findings["sketch"]:
            ast.parse(sketch)
        return audit

    return run


def get_call_counts(audit):
    counted = audit.findings[audit.findings["call_count"] > 0].fillna({"tool": ""})
    return counted.groupby(["kind", "tool"])["call_count"].sum().to_dict()


def get_finding(audit, kind):
    (row,) = audit.findings[audit.findings["kind"] == kind].itertuples()
    return row


def test_patterns_fields_constants_and_fan_outs_are_counted_once(run_audit):
    audit = run_audit(build_library, LIBRARY_TOOLS)
    findings = audit.findings
    assert findings.groupby("tool")["call_count"].sum().to_dict() == {
        "get_member": 40,
        "get_copy": 80,
        "get_fines": 40,
    }
    assert audit.calls_saved == pytest.approx(0.8) == findings["calls_saved"].sum()
    assert audit.tokens_saved == pytest.approx(findings["tokens_saved"].sum())
    assert findings["dollars_saved"].is_monotonic_decreasing
    assert (findings["cost_saved_low"] <= findings["cost_saved"]).all()
    assert audit.dollars == pytest.approx(audit.results.trials["cost"].sum())
    assert audit.input_tokens["tokens"].sum() == pytest.approx(
        audit.results.trials["input_tokens"].sum(), abs=5
    )
    assert "get_member" in str(audit.show_example(0))


def test_a_sketch_makes_the_calls_that_it_describes(run_audit):
    sketch = get_finding(run_audit(build_library, LIBRARY_TOOLS), "fan_out").sketch
    calls = []
    results = {"get_member": {"loans": [{"book": "a", "branch": "b"}]}}
    names = {"event": "result", "tool": "get_member", "results": results}
    exec(sketch, names | {"call_once": lambda *call: calls.append(call)})
    assert calls == [("get_copy", {"book": "a", "branch": "b", "full": True})]


def test_undeclared_tools_get_only_advice(run_audit):
    audit = run_audit(build_library)
    assert audit.calls_saved == audit.tokens_saved == 0
    assert audit.findings["advice"].all()
    assert set(audit.findings["tool"]) == set(LIBRARY_TOOLS)


@pytest.mark.parametrize("value_count", [3, 100_000])
def test_random_logs_have_no_findings(run_audit, value_count):
    def build(log, index):
        def make_value():
            return f"V{log.random.randrange(value_count)}"

        for _ in range(log.random.randint(1, 3)):
            log.add_user(make_value())
            for _ in range(log.random.randint(0, 3)):
                result = {"id": make_value(), "note": log.make_word()}
                log.add_call(log.random.choice("abc"), {"id": make_value()}, result)
            log.add_reply()

    audit = run_audit(build, ["a", "b", "c"], 100)
    assert audit.findings.empty
    assert audit.calls_saved == 0
    assert "found nothing" in str(audit)


def test_repeats_of_a_case_do_not_predict_each_other(run_audit):
    def build(log, index):
        log.row["case"] = f"c{index % 10}"
        log.add_user(f"topic{'abcdefghij'[index % 10]}")
        log.add_call("search", {"query": f"query {index % 10}"})
        log.add_reply(f"Answer {index % 10}")

    assert run_audit(build, ["search"], 100).findings.empty


@pytest.mark.parametrize(("word_count", "expected_calls"), [(1, 30), (3_000, 0)])
def test_unused_lookups_are_subtracted(run_audit, word_count, expected_calls):
    def build(log, index):
        book = log.make_id()
        log.row["messages"][0]["content"] = "Be brief. " * 100
        log.add_user(book)
        if index % 4:
            log.add_call("get_book", {"id": book}, {"text": log.make_text(word_count)})
        log.add_reply()

    audit = run_audit(build, ["get_book"])
    lookups = audit.findings[audit.findings["kind"] == "lookup"]
    assert lookups["call_count"].sum() == expected_calls
    if expected_calls:
        calls = [trial.trace.calls for trial in audit.results.runs]
        gross = sum(call[0].usage.input + call[0].usage.output for call in calls if len(call) > 1)
        assert 0 < lookups["token_count"].sum() < gross - 10 * 20
        assert lookups["precision"].item() == 0.75


def test_a_lookup_is_not_moved_before_a_write(run_audit):
    def build(log, index):
        book = log.make_id()
        log.add_user(book)
        log.add_call("renew", {"reason": log.make_word()})
        log.add_call("get_book", {"id": book})
        log.add_reply()

    audit = run_audit(build, ["get_book"])
    assert get_call_counts(audit) == {("sequence", "get_book"): 40}
    assert get_finding(audit, "sequence").statement.startswith("After renew")


def test_a_parallel_call_is_saved_only_as_a_whole(run_audit):
    def build(log, index):
        book = log.make_id()
        log.add_user(book)
        log.add_calls(("get_book", {"id": book}, "a"), ("search", {"query": log.make_word()}, "b"))
        log.add_reply()

    assert run_audit(build, ["get_book", "search"]).calls_saved == 0


@pytest.mark.parametrize(
    "make_message",
    [
        lambda n: (f"我的订单{n}到哪里了", n),
        lambda n: (f"ticket #W{n}?", f"#W{n}"),
        lambda n: (f"I am a.b{n}@example.org, hi", f"a.b{n}@example.org"),
        lambda n: (f"parcel ab{n} is late", f"AB{n}"),
        lambda n: (f"send {n % 7 + 1} to account {n}", n),
        lambda n: (f"Weather in {(city := ['Oslo', 'São Paulo', 'Zürich'][n % 3])}?", city),
    ],
)
def test_arguments_are_found_in_messages(run_audit, make_message):
    def build(log, index):
        message, value = make_message(1_000 + 37 * index)
        log.add_user(message)
        log.add_call("look_up", {"key": value})
        log.add_reply()

    assert run_audit(build, ["look_up"]).calls_saved == 0.5


def test_templates_follow_a_result_and_log_text_stays_text(run_audit, tmp_path):
    hostile = "'''\"\n\\'); raise SystemExit # <script>alert(1)</script>\x1b"

    def build(log, index):
        result = {hostile: log.make_word(), "days": index + 2}
        log.add_user()
        log.add_call("get_loan", {"query": log.make_word()}, result)
        log.add_reply(f"{hostile} {result[hostile]} is due in {result['days']} days.")

    audit = run_audit(build, ["get_loan"])
    assert get_call_counts(audit) == {("reply_template", "get_loan"): 40}
    replies = []
    results = {"get_loan": {hostile: "Emma", "days": 3}}
    names = {"event": "result", "tool": "get_loan", "results": results, "reply": replies.append}
    exec(get_finding(audit, "reply_template").sketch, names)
    assert replies == [f"{hostile} Emma is due in 3 days."]
    audit.report(tmp_path / "report.html")
    pages = [audit._repr_html_(), (tmp_path / "report.html").read_text()]
    assert not any("<script>" in page for page in pages)
    assert "\x1b" not in str(audit)
    assert run_audit(build).calls_saved == 0


def test_a_classifier_chooses_among_tools(run_audit):
    intents = {"author": "get_author", "shelf": "get_shelf", "year": "get_year", "price": "quote"}

    def build(log, index):
        word, name = list(intents.items())[index % 4]
        book = log.make_id()
        log.add_user(f"what is the {word} of {book}")
        log.add_call(name, {"id": book})
        log.add_reply()

    declared = list(intents.values())[:3]
    audit = run_audit(build, declared, 80)
    assert get_call_counts(audit) == {("next_action", name): 20 for name in declared}


def test_a_request_for_an_argument_counts_only_if_it_is_answered(run_audit):
    def build(log, index):
        card = log.make_id("M")
        log.add_user()
        log.add_reply(f"{log.make_text()}: which card number?")
        log.add_user(card if index % 4 else "")
        if index % 4:
            log.add_call("get_member", {"card": card})
        log.add_reply()

    assert get_call_counts(run_audit(build, ["get_member"])) == {
        ("lookup", "get_member"): 30,
        ("argument_request", "get_member"): 30,
    }


def test_wasted_calls_and_unused_tools(run_audit):
    names = ["search", "poll", "broken", "think", "fax"]

    def build(log, index):
        log.row["tools"] = [{"type": "function", "function": {"name": name}} for name in names]
        query = {"query": log.make_word()}
        log.add_user()
        for _ in range(2):
            log.add_call("search", query, "the same")
        job = {"job": log.make_word()}
        for _ in range(2):
            log.add_call("poll", job)
        log.add_call("broken", {"id": log.make_word()}, "Error: no connection")
        log.add_call("think", {"thought": log.make_text()}, "")
        log.add_reply()

    audit = run_audit(build, names)
    assert get_call_counts(audit) == {
        ("repeated_call", "search"): 40,
        ("failing_call", "broken"): 40,
        ("empty_result", "think"): 40,
    }
    assert get_finding(audit, "unused_tool").tool == "fax"


@pytest.mark.parametrize("is_list", [False, True])
def test_large_results_of_which_little_is_used(run_audit, is_list):
    def build(log, index):
        title = log.make_word()
        result = {"title": title, "debug": log.make_text(300)}
        if is_list:
            result = [{"title": title}, *({"title": log.make_word()} for _ in range(80))]
        log.add_user()
        log.add_call("search", {"query": log.make_word()}, result)
        log.add_reply(f"{log.make_text()} {title}")

    finding = get_finding(run_audit(build, ["search"]), "large_result")
    assert ("truncate_lists" if is_list else "['debug']") in finding.sketch
    assert finding.call_count == 0
    assert 0.6 < finding.tokens_saved < 0.95
    undeclared = get_finding(run_audit(build), "large_result")
    assert (undeclared.advice, undeclared.tokens_saved) == (True, 0)


@pytest.mark.parametrize("has_time", [False, True])
def test_prefix_caching_and_what_breaks_it(run_audit, has_time):
    def build(log, index):
        time = f"Time: {index * 7_919}. " if has_time else ""
        log.row["messages"][0]["content"] = time + "Follow the policy. " * 1_000
        log.add_user()
        log.add_reply()

    audit = run_audit(build)
    assert list(audit.findings["kind"]) == ["prefix_break" if has_time else "prefix_caching"]
    assert audit.cost_saved == pytest.approx(0.9 * 39 / 40, abs=0.02)
    assert audit.tokens_saved == 0
    assert audit.input_tokens["part"][0] == "system prompt"


async def test_results_of_compare_with_json_actions_and_examples(stub):
    @tool(risk="read")
    def get_parcel(number: int) -> dict:
        """Return a parcel."""
        return {"depot": f"D{number * 7}"}

    def send_fax(text: str) -> None:
        """Send a fax."""

    tools = Tools(get_parcel, send_fax)
    examples = [("Find 1", [("get_parcel", {"number": 1}, {"depot": "D7"})], "It is at D7.")]

    async def with_examples(run, question):
        return await react(run, question, tools, examples=examples)

    async def one_call(run, question):
        return await run.ask(question)

    def respond(request):
        text = request["messages"][-1]["content"]
        if depot := re.search(r"D\d+", text):
            return make_action("final_answer", {"value": f"It is at {depot[0]}."})
        return make_action("get_parcel", {"number": int(text.split()[-1])})

    cases = [Case(id=f"c{n}", input=f"Find {n}", expected="") for n in range(100, 120)]
    stub.script(respond)
    model = stub.model(native_tools=False)
    results = await compare([with_examples, one_call], cases, model=model)
    audit = audit_traces(results, tools, variants="with_examples")
    assert get_call_counts(audit) == {
        ("lookup", "get_parcel"): 20,
        ("reply_template", "get_parcel"): 20,
    }
    parts = set(audit.input_tokens["tool"].fillna(audit.input_tokens["part"]))
    assert parts == {"system prompt", "tool schemas", "examples", "history", "get_parcel"}
    assert (
        get_finding(audit_traces(results, variants="with_examples"), "unused_tool").tool
        == "send_fax"
    )
    assert audit_traces(results, tools).call_count == 60


def test_few_cases_and_bad_arguments(run_audit):
    audit = run_audit(build_library, ["get_membr"], count=1)
    assert audit.findings.empty
    assert "at least 4 different cases" in str(audit)
    assert "never called: get_membr" in str(audit)
    with pytest.raises(TypeError, match="Results of load_logs or compare, not str"):
        audit_traces("calls.jsonl")


def test_command_prints_findings_and_writes_a_report(write_logs, tmp_path, capsys):
    path = write_logs(build_library)
    saved = tmp_path / "saved.json"
    load_logs(path).save(saved)
    options = ["--read-only-tool", "get_member", "--out", str(tmp_path / "out")]
    report = tmp_path / "out" / "report.html"
    for source in (path, saved):
        assert main(["audit", str(source), *options]) == 0
        output = capsys.readouterr().out
        assert "look-up: get_member" in output
        assert "Only a rerun" in output
        assert 'class="timeline"' in report.read_text()
    report.write_text("My own page")
    assert main(["audit", str(path), *options]) == 1
    assert report.read_text() == "My own page"


@pytest.mark.slow
def test_run_prints_the_audit_cell_of_a_notebook(tmp_path, capsys):
    path = tmp_path / "logs.ipynb"
    cell = nbformat.v4.new_code_cell("6 * 7", metadata={"tags": ["audit"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path)
    assert main(["run", str(path), "--save"]) == 0
    assert capsys.readouterr().out == "42\n"
    assert nbformat.read(path, as_version=4).cells[0].outputs
    assert main(["run", str(path), "--model", "other"]) == 1


@pytest.mark.skipif(not os.environ.get("AGENTLAB_DATASETS"), reason="needs the public datasets")
def test_tau_bench():
    logs = load_logs(tau_bench.fetch_log(), tau_bench.COLUMNS)
    audit = audit_traces(logs, tau_bench.READ_ONLY_TOOLS)
    assert audit.call_count == 2_454
    assert 0.24 < audit.calls_saved < 0.3
    assert audit.tokens_saved > 0
    assert not audit.findings["tool"].isin(audit.other_tools)[~audit.findings["advice"]].any()


async def test_scripted_and_simulated_users_are_audited_apart(stub):
    async def ask_once(run, message):
        return await run.ask(message)

    cases = [Case(id="scripted", input="a")]
    cases += [Case(id=f"simulated {n}", input="b", user_instructions="Leave.") for n in range(2)]
    results = await compare([ask_once], cases, model=stub.model())
    assert audit_traces(results).call_count == 1
    assert "simulated user are left out" in repr(audit_traces(results))
    assert audit_traces(results.only(user="simulated")).call_count == 2
