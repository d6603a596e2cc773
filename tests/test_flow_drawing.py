import random
import re
from dataclasses import dataclass, make_dataclass, replace
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest
from helpers import asks, make_cases
from stub import make_error, make_reply

from agentlab import Results, Run, TrialError, compare
from agentlab.flows import Done, Rule, decision_table, machine, otherwise, rules, step, wire
from agentlab.flows.engine import CompiledRule

SVG = "{http://www.w3.org/2000/svg}"
Question, Draft, Approved, Reply, Left, Right = (
    make_dataclass(name, [("text", str)])
    for name in ("Question", "Draft", "Approved", "Reply", "Left", "Right")
)


async def write(run, question: Question) -> Draft:
    return Draft(await run.ask(question.text))


async def shorten(run, draft: Draft) -> Draft:
    return Draft(await run.ask(draft.text))


def review(run, draft: Draft) -> Approved | Question:
    if draft.text == "staff":
        run.hand_over("For a colleague.")
    return Question("again") if draft.text == "bad" else Approved(draft.text)


def send(approved: Approved) -> Reply:
    return Reply(approved.text)


def build_editor_flow(first=write):
    too_long = Rule(lambda draft: len(draft.text) > 9, shorten)
    return machine(first, too_long, review, send, start=Question, end=Reply, name="editor")


async def left(run, question: Question) -> Left:
    return Left(await run.ask(question.text))


def right(question: Question) -> Right:
    return Right(question.text)


def join(one: Left, other: Right) -> Reply:
    return Reply(one.text + other.text)


def build_diamond_flow():
    return wire(join, left, right, start=Question, goal=Reply, name="diamond")


def make_variant(flow, name="edits"):
    async def run_flow(run, text):
        return (await flow(run, Question(text))).text

    run_flow.__name__ = name
    return run_flow


async def record_trace(flow, stub, *answers):
    stub.script(*answers)
    run = Run(stub.model())
    await flow(run, Question("hello"))
    return run.trace


def parse_svg(output):
    return ElementTree.fromstring(output._repr_mimebundle_()["image/svg+xml"])


def find_groups(root, kind):
    return [group for group in root.iter(f"{SVG}g") if group.get("class") == kind]


def get_highlighted_names(output, kind):
    (used,) = find_groups(parse_svg(output), "used")
    return [group[0].text.split("\n")[0] for group in find_groups(used, kind)]


def get_step_details(output, name):
    lines = repr(output).splitlines()
    return next(b.strip() for a, b in pairwise(lines) if re.match(rf"{name}( \(.*\))?:", a))


def get_node_bounds(root):
    bounds = {}
    for group in find_groups(root, "step") + find_groups(root, "state"):
        x, y = map(float, re.findall(r"[-\d.]+", group.get("transform")))
        width, height = (float(group[1].get(side)) for side in ("width", "height"))
        bounds[group[0].text.split("\n")[0]] = (x, y, x + width, y + height)
    return bounds


def sample_path_points(path):
    x = y = 0
    for command, numbers in re.findall(r"([MLC])([^MLC]+)", path):
        *controls, x1, y1 = map(float, numbers.split())
        xa, ya, xb, yb = controls or (x, y, x1, y1)
        for t in [n / 16 for n in range(17)] if command != "M" else []:
            a = (1 - t) ** 3
            b = 3 * t * (1 - t) ** 2
            c = 3 * t * t * (1 - t)
            d = t**3
            yield a * x + b * xa + c * xb + d * x1, a * y + b * ya + c * yb + d * y1
        x = x1
        y = y1


def assert_no_overlaps(output):
    root = parse_svg(output)
    node_bounds = list(get_node_bounds(root).values())
    for a, b in combinations(node_bounds, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    for arrow in find_groups(root, "arrow"):
        for x, y in sample_path_points(arrow[1].get("d")):
            assert -1 <= x < float(root.get("width"))
            assert not any(a + 1 < x < c - 1 and b + 1 < y < d - 1 for a, b, c, d in node_bounds)


def test_a_flow_shows_its_structure():
    flow = build_editor_flow()
    bundle = flow._repr_mimebundle_()
    assert bundle["text/plain"].splitlines() == [
        "Flow editor: from Question to Reply.",
        "shorten (if len(draft.text) > 9): Draft -> Draft",
        "write: Question -> Draft",
        "review (otherwise): Draft -> Approved or Question",
        "send: Approved -> Reply",
    ]
    assert (
        len(find_groups(parse_svg(flow), "state")),
        len(find_groups(parse_svg(flow), "step")),
    ) == (4, 4)
    assert_no_overlaps(flow)


def test_rules_read_as_a_priority_list():
    flow = rules(
        otherwise(Done, name="last"),
        Rule(bool, abs, name="low"),
        Rule(bool, abs, 5, name="high", final=True),
    )
    node_bounds = get_node_bounds(parse_svg(flow))
    assert sorted(node_bounds, key=lambda n: node_bounds[n][1]) == [
        "state",
        "high",
        "low",
        "last",
        "end",
    ]
    assert "last (otherwise): state -> state or end" in repr(flow.draw())
    assert_no_overlaps(flow)


async def test_a_path_is_numbered_with_its_tokens(stub):
    flow = build_editor_flow()
    output = flow.draw(await record_trace(flow, stub, "bad", "fine"))
    assert get_step_details(output, "write") == "step 1, 3; 200 tokens"
    assert get_step_details(output, "review") == "step 2, 4; 0 tokens"
    assert get_step_details(output, "shorten") == "never fired"
    assert get_highlighted_names(output, "step") == ["write", "review", "send"]
    assert "review → Question: 1 time" in get_highlighted_names(output, "arrow")
    assert "Model: scripted." in "".join(parse_svg(output).itertext())
    assert_no_overlaps(output)


async def test_wired_step_counts_all_inputs_and_machine_step_counts_one(stub):
    output = build_diamond_flow().draw(await record_trace(build_diamond_flow(), stub, "ok"))
    assert "join: Left ×1 and Right ×1 -> Reply ×1" in repr(output)
    assert_no_overlaps(output)

    def either(state: Question | Draft) -> Draft | Reply:
        return Draft("") if isinstance(state, Question) else Reply("")

    flow = machine(either, start=Question, end=Reply)
    assert "Question ×1 or Draft ×1 ->" in repr(flow.draw(await record_trace(flow, stub, "ok")))


async def test_unknown_usage_is_not_zero(stub):
    flow = build_editor_flow()
    reply_without_usage = make_reply("fine", usage=None)
    assert (
        get_step_details(flow.draw(await record_trace(flow, stub, reply_without_usage)), "write")
        == "step 1; tokens unknown"
    )
    output = flow.draw(await record_trace(flow, stub, "bad", reply_without_usage))
    assert get_step_details(output, "write") == "step 1, 3; 100 tokens + unknown in 1 call"


async def test_a_flow_inside_a_step_counts_for_both(stub):
    inner = build_editor_flow()
    outer = machine(inner, start=Question, end=Reply, name="outer")
    trace = await record_trace(outer, stub, "much too long", "fine")
    assert get_step_details(outer.draw(trace), "editor") == "step 1; 200 tokens"
    assert get_step_details(inner.draw(trace), "shorten") == "step 2; 100 tokens"


def make_flaky_step(failure_count):
    errors = [ValueError("no")] * failure_count

    def write(question: Question) -> Draft:
        if errors:
            raise errors.pop()
        return Draft("fine")

    return write


async def test_rescued_attempts_are_failures(stub):
    for first in (
        step(make_flaky_step(2), retries=2),
        step(make_flaky_step(9), retries=1, fallback=Draft("fine")),
    ):
        output = (flow := build_editor_flow(first)).draw(await record_trace(flow, stub, "ok"))
        assert get_step_details(output, "write") == "step 1; 0 tokens; 2 failures, 2 rescued: error"


@pytest.mark.parametrize(
    ("first", "count"),
    [
        (make_flaky_step(9), "1 failure"),
        (step(make_flaky_step(9)), "1 failure"),
        (step(step(make_flaky_step(9))), "1 failure"),
        (step(make_flaky_step(9), retries=2), "3 failures"),
    ],
)
async def test_propagated_error_counts_once(stub, first, count):
    flow = build_editor_flow(first)
    run = Run(stub.model())
    with pytest.raises(ValueError, match="no"):
        await flow(run, Question(""))
    assert get_step_details(flow.draw(run.trace), "write") == f"step 1; 0 tokens; {count}: error"


async def test_handing_over_is_no_failure(stub):
    stub.script("staff")
    flow = build_editor_flow()
    run = Run(stub.model())
    with pytest.raises(TrialError):
        await flow(run, Question(""))
    assert get_step_details(flow.draw(run.trace), "review") == "step 2; 0 tokens, handed over"


async def test_results_are_aggregated_or_filtered_to_one_trial(stub):
    stub.script(lambda request: make_error(400) if "question 2" in str(request) else "ok")
    flow = build_editor_flow()
    results = await compare([asks, make_variant(flow)], make_cases(3), model=stub.model())
    output = flow.draw(results)
    assert output.bundle == flow.draw(results, "edits").bundle
    assert get_step_details(output, "write").startswith("fired 3 times, 200 tokens; 1 failure")
    assert results.label in repr(output)
    one = flow.draw(results, "edits", "c0")
    assert "edits on case c0: passed." in repr(one) and results.label in repr(one)
    assert one.bundle == flow.draw(results, case="c0").bundle
    assert get_step_details(flow.draw(results.trial("edits", "c0")), "send") == get_step_details(
        one, "send"
    )
    for absent in [(results, "asks"), (results, "asks", "c0"), (results.only("asks"),)]:
        assert "never ran" in repr(flow.draw(*absent))
    assert "never ran" in "".join(parse_svg(flow.draw(Run(stub.model()).trace)).itertext())
    results.save("saved.json")
    assert flow.draw(Results.load("saved.json")).bundle == output.bundle


async def test_invalid_selection_raises(stub):
    flow = build_editor_flow()
    results = await compare(
        [make_variant(flow, "a"), make_variant(flow, "b")], make_cases(), model=stub.model()
    )
    for arguments, expected_message in [
        ((results,), "Several variants used the flow editor. Choose from: a, b"),
        ((results, "z"), "no variant 'z'. Choose from: a, b"),
        ((results, "a", "z"), "no case 'z'. Choose from: c0"),
        ((results.runs[0], "a"), "chosen from results"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            flow.draw(*arguments)
    with pytest.raises(TypeError, match=r"run\.trace, not Run"):
        flow.draw(Run(stub.model()))


async def test_replays_render_identically(stub):
    flow = build_editor_flow()
    output = []
    for _ in range(3):
        results = await compare(
            [make_variant(flow)], make_cases(3), model=stub.model(), recording="rec"
        )
        output.append([flow.draw(results).bundle, flow.draw(results.runs[0].trace).bundle])
    assert output[1] == output[2]


def test_names_are_escaped():
    @dataclass
    class Ticket:
        note: str

    name = '<script>"&\x00\x1b\ud800'
    value = "long " * 100 + "tail"
    table = decision_table([{"note": value, "then": 1}, {"then": 2}], state=Ticket)
    flow = rules(Rule(bool, abs, name=name + "x" * 300), *table, name=name)
    root = parse_svg(flow)
    assert not list(root.iter(f"{SVG}script"))
    assert max(len(text.text) for text in root.iter(f"{SVG}text")) < 90
    titles = "".join(title.text for title in root.iter(f"{SVG}title"))
    assert "x" * 300 in titles and '<script>"&\\x00' in titles
    assert repr(flow.draw()).replace("\n", "").isprintable()


def build_random_flow(steps, seed):
    rng = random.Random(seed)
    states = [f"S{n}" for n in range(steps + 1)]

    def sample_states(state):
        return tuple(dict.fromkeys([state, *rng.sample(states, rng.choice([0, 0, 1, 2]))]))

    compiled_rules = [
        CompiledRule(
            f"step{n}",
            "",
            None,
            None,
            sample_states(rng.choice(states[: n + 1])),
            sample_states(states[n + 1]),
        )
        for n in range(steps)
    ]
    return replace(
        build_editor_flow(), compiled_rules=compiled_rules, starts=("S0",), ends=(states[-1],)
    )


@pytest.mark.parametrize("steps", [1, 3, 6, 12, 42])
def test_arrows_do_not_intersect_nodes(steps):
    for seed in range(6 if steps < 20 else 1):
        assert_no_overlaps(build_random_flow(steps, seed))


async def test_large_flows_and_results_are_drawn(stub):
    flow = build_editor_flow()
    results = await compare([make_variant(flow)], make_cases(), model=stub.model())
    results.runs *= 5_000
    assert get_step_details(flow.draw(results), "write") == "fired 5,000 times, 500,000 tokens"
    assert len(build_random_flow(200, 0).draw().bundle["image/svg+xml"]) < 500_000
