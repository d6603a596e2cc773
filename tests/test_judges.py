import json
import math

import numpy as np
import pandas as pd
import pytest
from helpers import add, make_agent
from openpyxl import Workbook
from stub import make_tool_reply

from agentlab import Case, Grade, Model, Results, compare, label_trials, validate_judge
from agentlab.analysis.judges.correction import correct_completion

CASES = [Case(id=f"{n:03}", input=n) for n in range(20)]
# The judge passes 0 to 11. The labels pass 0 to 8, and 12.
LABELS = {("first_design", f"{n:03}"): n < 9 or n == 12 for n in range(20)}


async def first_design(run, number):
    return number


async def second_design(run, number):
    return number + 10


def is_small(output):
    return Grade(output < 12, "JUDGE'S REASON")


async def run_study(variants=(first_design, second_design), cases=CASES, grade=is_small, **options):
    return await compare(variants, cases, model=Model("local"), grade=grade, **options)


@pytest.fixture
async def results():
    return await run_study()


def send_action(widget, action, version=None):
    message = {"action": action, "version": version or widget.state["version"]}
    widget._handle_custom_msg(message, [])


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_statistics_match_a_manual_calculation(results):
    validation = validate_judge(results, LABELS)
    assert validation.confusion.to_numpy().tolist() == [[9, 1], [3, 7]]
    assert (validation.agreement, validation.kappa) == pytest.approx((0.8, 0.6))
    assert validation.disagreements["case"].tolist() == ["009", "010", "011", "012"]
    row = validation.completion.loc["first_design"]
    assert (row.judged, row.corrected) == (0.6, 0.5)
    # With every trial labelled, this is Wilson's interval for 10 of 20.
    assert (row.corrected_low, row.corrected_high) == pytest.approx((0.2993, 0.7007), abs=1e-4)
    assert math.isnan(validation.completion.loc["second_design", "corrected"])
    assert "Agreement 80% (58-92) on 20 labels, kappa 0.60" in repr(validation)


def test_labels_may_oversample_one_verdict(results):
    labels = {key: LABELS[key] for key in LABELS if key[1] in ("000", "001", "002", "009")}
    labels |= {key: LABELS[key] for key in LABELS if key[1] >= "012"}
    assert validate_judge(results, labels).completion.loc["first_design", "corrected"] == 0.5


def test_few_agreeing_labels_leave_a_wide_interval(results):
    validation = validate_judge(results, {("first_design", f"00{n}"): True for n in range(3)})
    row = validation.completion.loc["first_design"]
    assert row.corrected == 0.6
    assert row.corrected_low < 0.25
    assert row.corrected_high == 1
    assert math.isnan(validation.kappa)
    assert "kappa undefined" in validation._repr_html_()


@pytest.mark.parametrize(
    ("case_count", "repeats", "label_count", "rate", "false_pass", "false_fail", "max_width"),
    [
        (200, 1, 8, 0.7, 0.2, 0.05, 0.65),
        (200, 1, 100, 0.7, 0.3, 0.05, 0.17),
        (1000, 1, 15, 0.9, 0.3, 0.02, 0.35),  # The judge often looks perfect.
        (500, 1, 50, 0.5, 0.5, 0.5, 0.3),  # The judge is random.
        (60, 5, 60, 0.6, 0.3, 0.1, 0.55),  # Five identical repeats of only 12 cases are labelled.
    ],
)
def test_interval_coverage(
    case_count, repeats, label_count, rate, false_pass, false_fail, max_width
):
    random = np.random.default_rng(1)
    intervals = []
    for _ in range(500):
        truth = random.random(case_count) < rate
        is_error = random.random(case_count) < np.where(truth, false_fail, false_pass)
        labels = np.repeat(truth, repeats).astype(float)
        labels[label_count:] = np.nan
        verdicts = np.repeat(truth ^ is_error, repeats).astype(float)
        case_indexes = np.repeat(np.arange(case_count), repeats)
        intervals.append(correct_completion(case_indexes, verdicts, labels))
    estimate, low, high = np.array(intervals).T
    assert ((low <= rate) & (rate <= high)).mean() >= 0.93
    assert estimate.mean() == pytest.approx(rate, abs=0.025)
    assert (high - low).mean() < max_width


async def test_identical_repeats_add_no_evidence(results):
    repeated = await run_study(repeats=3)
    labels = {(*key, n): label for key, label in LABELS.items() if key[1] < "015" for n in range(3)}
    single = validate_judge(results, {key[:2]: label for key, label in labels.items()})
    validation = validate_judge(repeated, labels)
    columns = ["corrected", "corrected_low", "corrected_high"]
    pd.testing.assert_frame_equal(validation.completion[columns], single.completion[columns])
    assert validation.agreement_interval == pytest.approx(single.agreement_interval)


async def test_a_crash_fails_without_counting_as_agreement():
    async def crash_on_large(run, number):
        assert number < 10
        return number

    results = await run_study({"first_design": crash_on_large})
    validation = validate_judge(results, LABELS)
    assert (validation.label_count, len(validation.ignored)) == (10, 10)
    assert validation.completion["corrected"].tolist() == [0.45]


async def test_metric_selects_one_grader():
    graders = {
        "small": lambda output: Grade(output < 12, score=0.5),
        "never": lambda output: False,
        "size": lambda output: output + 2.5,
    }
    results = await run_study(grade=graders)
    assert validate_judge(results, LABELS, metric="small").kappa == pytest.approx(0.6)
    assert validate_judge(results, LABELS).kappa == 0
    with pytest.raises(ValueError, match=r"'size'\. Choose from: small, never"):
        validate_judge(results, LABELS, metric="size")


def test_every_source_gives_the_same_labels(results, tmp_path):
    rows = [[*key, "Pass" if label else " FAIL"] for key, label in LABELS.items()]
    rows = [["Review"], [], ["Variant", "Case ID", "Label"], *rows, ["second_design", "001", ""]]
    (tmp_path / "a.csv").write_text("\r\n".join(map(";".join, rows)), "utf-8-sig")
    book = Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    frame = pd.Series(LABELS).rename_axis(["variant", "case"]).to_frame("passed")
    frame.reset_index().to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.reset_index().to_json(tmp_path / "a.json", orient="records")
    exported = results.trials.assign(label=[LABELS.get((t.variant, t.case)) for t in results.runs])
    for source in [*tmp_path.glob("a.*"), frame, frame["passed"], exported]:
        assert validate_judge(results, source).confusion.to_numpy().tolist() == [[9, 1], [3, 7]]
    renamed = frame.rename(columns={"passed": "Correct?"})
    assert validate_judge(results, renamed, columns={"label": "Correct?"}).label_count == 20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("variant,case,label\nfirst_design,001,maybe", "row 2: expected pass or fail.*'maybe'"),
        ("variant,case,label\nfirst_design,1,yes", "row 2: the results have no case '1'"),
        ("variant,case,label\nthird,001,yes", "no variant 'third'"),
        ("variant,case,repeat,label\nfirst_design,001,1,yes", "no repeat 1"),
        ("variant,case,label\nfirst_design,001,1\nfirst_design,001,0", "contradicts that of row 2"),
        ("case,label\n001,yes", "row 2: the label has no variant"),
        ("variant,case,verdict\nfirst_design,001,yes", "no column 'label'"),
        ("variant,case,status,passed,calls\nfirst_design,001,ok,True,0", "judge's own verdict"),
        ("variant,case,label\nfirst_design,001,", "no usable labels"),
    ],
)
def test_an_invalid_file_names_the_cause(results, tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        validate_judge(results, tmp_path / "labels.csv")


def test_the_widget_saves_resumes_and_corrects(results, tmp_path):
    path = tmp_path / "new" / "labels.jsonl"
    widget = label_trials(results, path)
    version = widget.state["version"]
    send_action(widget, "next")
    send_action(widget, "pass")
    send_action(widget, "pass", version)  # a double click
    assert len(read_rows(path)) == 1
    resumed = label_trials(results, path)
    assert resumed.state["html"] == widget.state["html"]
    for action in ["pass", "back", "back", "fail"]:
        send_action(resumed, action)
    assert [row["label"] for row in read_rows(path)] == [False, True]
    assert "Trial 3 of 40" in resumed.state["html"]
    for _ in range(39):
        send_action(resumed, "fail")
    assert "Every trial has a label" in resumed.state["html"]
    assert validate_judge(results, path).label_count == 40
    assert validate_judge(results.only("first_design"), path).label_count == 20


async def test_the_widget_is_blind_to_variants_and_verdicts(results, tmp_path):
    def collect_states(results, directory, seed=0):
        widget = label_trials(results, tmp_path / directory / "labels.jsonl", seed=seed)
        states = []
        for _ in range(10):
            states.append(widget.state)
            send_action(widget, "pass")
        return str(states)

    states = collect_states(results, "a")
    assert "_design" not in states
    inverted = await run_study(
        [second_design, first_design], CASES[::-1], lambda output: output > 11
    )
    assert collect_states(inverted, "b") == states
    assert collect_states(results, "c", seed=1) != states


async def test_a_label_does_not_apply_to_a_changed_output(tmp_path):
    async def changed_design(run, number):
        return number or "<b>changed</b>"

    path = tmp_path / "labels.jsonl"
    before = await run_study([first_design], CASES[:3])
    after = await run_study({"first_design": changed_design}, CASES[:3], lambda output: True)
    widget = label_trials(before, path)
    for _ in range(3):
        send_action(widget, "pass")
    with pytest.warns(UserWarning, match="changed after labelling: 1"):
        assert validate_judge(after, path).label_count == 2
    widget = label_trials(after, path)
    assert "&lt;b&gt;changed" in widget.state["html"]
    send_action(widget, "fail")
    assert validate_judge(after, path).disagreements["case"].tolist() == ["000"]
    assert "<b>changed" not in validate_judge(after, path)._repr_html_()
    assert validate_judge(before, path).agreement == 1


async def test_labels_of_a_conversation_survive_saving_the_results(stub, tmp_path):
    async def run_conversation(run, message):
        await run.reply_to_user(await make_agent(add)(run, message["text"]))
        await run.reply_to_user("Goodbye")
        return "Goodbye"

    stub.script(make_tool_reply("add", {"a": 2, "b": 3}), "It is 5.")
    cases = [Case(id="a", input={"text": "2 + 3?", "pair": (1, 2.0)}, user_turns=["Thanks"])]
    results = await compare([run_conversation], cases, model=stub.model())
    path = tmp_path / "labels.jsonl"
    assert "add(" not in label_trials(results, path, show_tool_calls=False).state["html"]
    widget = label_trials(results, path)
    positions = list(
        map(widget.state["html"].index, ["2 + 3?", "add(", "It is", "Thanks", "Goodb"])
    )
    assert positions == sorted(positions)
    send_action(widget, "pass")
    results.save(tmp_path / "results.json")
    assert validate_judge(Results.load(tmp_path / "results.json"), path).label_count == 1


def test_a_damaged_label_file_is_reported_and_not_overwritten(results, tmp_path):
    path = tmp_path / "labels.jsonl"
    widget = label_trials(results, path)
    path.write_text("<<<<<<< HEAD\n")
    send_action(widget, "pass")
    assert "The label was not saved" in widget.state["html"]
    assert "Trial 1 of" in widget.state["html"]
    with pytest.raises(ValueError, match=r"labels\.jsonl, line 1"):
        label_trials(results, path)
    assert path.read_text() == "<<<<<<< HEAD\n"


async def test_simulated_users_are_not_merged_into_completion(stub):
    cases = [Case(id="a", input=1), Case(id="b", input=50, user_instructions="Leave.")]
    results = await run_study([first_design], cases, user_model=stub.model())
    validation = validate_judge(
        results, {("first_design", "a"): True, ("first_design", "b"): False}
    )
    assert (validation.label_count, validation.completion["corrected"].tolist()) == (2, [1])
    assert "scripted users only" in repr(validation)


async def test_excluded_trials_are_counted_apart():
    def raise_from_ten(output):
        return 1 / (output < 10) > 0

    results = await run_study(cases=CASES[:3], grade=raise_from_ten)
    labels = {("first_design", "000"): True, ("second_design", "000"): False}
    validation = validate_judge(results, labels)
    assert validation.completion["trials"].tolist() == [3, 0]
    assert (validation.agreement, len(validation.ignored)) == (1, 1)
    assert "without 3 excluded or stopped trials" in repr(validation)


def test_the_widget_rejects_a_baseline_and_other_file_types(results, tmp_path):
    results.save_baseline(tmp_path / "baseline.json")
    with pytest.raises(ValueError, match="baseline has no outputs"):
        label_trials(Results.load(tmp_path / "baseline.json"), tmp_path / "labels.jsonl")
    with pytest.raises(ValueError, match=r"ends in \.jsonl"):
        label_trials(results, tmp_path / "baseline.json")
