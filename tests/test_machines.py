import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NewType

import pytest
from pydantic import BaseModel, SecretStr

from agentlab import Model, Run, TrialError
from agentlab.fingerprint import compute_fingerprint
from agentlab.flows import (
    Outcome,
    Rule,
    load_state,
    machine,
    otherwise,
    partial,
    rules,
    save_state,
    step,
    wire,
)

MODEL = Model("unused", base_url="http://127.0.0.1:1/v1")


class Draft(BaseModel):
    text: str


@dataclass
class Checked:
    text: str


class Sent(BaseModel):
    text: str


class Dropped(BaseModel): ...


def start(text: str) -> Draft:
    return Draft(text=text)


def lengthen(draft: Draft) -> Draft:
    return Draft(text=draft.text * 2)


def check(draft: Draft) -> Checked | Dropped:
    return Dropped() if "x" in draft.text else Checked(draft.text)


async def send(run, checked: Checked) -> Sent:
    return Sent(text=checked.text)


def is_short(draft):
    return len(draft.text) < 4


FLOW = machine(check, Rule(is_short, lengthen), send, start, start=str, end=Sent | Dropped)


async def test_a_machine_follows_types_and_guards():
    run = Run(MODEL)
    assert await FLOW(run, "a") == Sent(text="aaaa")
    transitions = [
        (s.name, s.transition.target, s.transition.unmatched) for s in run.trace.transitions
    ]
    assert transitions[1:4] == [
        ("lengthen", "Draft", []),
        ("lengthen", "Draft", []),
        ("check", "Checked", ["lengthen: is_short"]),
    ]
    assert await FLOW(run, "x") == Dropped()


async def test_machine_resumes_from_a_saved_state():
    save_state(Checked("北京"), "state.json")
    assert await FLOW(Run(MODEL), load_state("state.json", Draft | Checked)) == Sent(text="北京")


async def test_invalid_result_or_input_type_raises():
    def return_wrong_type(draft: Draft) -> Sent:
        return Dropped()

    with pytest.raises(TypeError, match="return_wrong_type returned Dropped, and declares Sent"):
        await machine(return_wrong_type, start=Draft, end=Sent)(Run(MODEL), Draft(text=""))
    with pytest.raises(TypeError, match=r"takes .*, not int"):
        await FLOW(Run(MODEL), 3)


async def test_error_includes_the_state_when_no_guard_matches():
    flow = machine(Rule(is_short, check), start=Draft, end=Checked | Dropped)
    with pytest.raises(TrialError, match=r'Draft \{"text": "long"\}.*check: is_short'):
        await flow(Run(MODEL), Draft(text="long"))


def return_untyped_dict(draft: Draft) -> dict: ...
def take_untyped_dicts(draft: list[dict[str, Any]]) -> Sent: ...
def omit_parameter_hint(draft) -> Sent: ...
def omit_return_hint(draft: Draft): ...
def send_draft(draft: Draft) -> Sent: ...
def repeat_check(checked: Checked) -> Checked: ...
def approve(draft: Draft) -> Checked: ...
def send_copy(draft: Draft) -> Sent: ...


@pytest.mark.parametrize("build", [machine, wire])
@pytest.mark.parametrize(
    ("steps", "error_pattern"),
    [
        ([return_untyped_dict], "return_untyped_dict's result is an untyped dict"),
        ([take_untyped_dicts], "take_untyped_dicts's parameter draft is an untyped dict"),
        ([omit_parameter_hint], "omit_parameter_hint's parameter draft needs a type hint"),
        ([omit_return_hint], "omit_return_hint's result needs a type hint"),
        ([send_draft, send], "send (takes|needs) Checked, which no(thing| step) produces"),
        ([send_draft, send_copy], "send_draft and send_copy both .* ambiguous"),
        ([approve], "approve can return Checked|goal Sent cannot be reached"),
        ([check, send], "check can return Dropped, which no step"),
    ],
)
def test_invalid_flow_is_rejected_at_construction(build, steps, error_pattern):
    with pytest.raises((TypeError, ValueError), match=error_pattern):
        build(*steps, start=Draft, **{"end" if build is machine else "goal": Sent})


def test_cycle_without_an_exit_is_rejected():
    with pytest.raises(ValueError, match="Checked, from which the end cannot be reached"):
        machine(approve, repeat_check, start=Draft, end=Sent)


Words = NewType("Words", list)
Count = NewType("Count", int)


def split(text: str) -> Words:
    return text.split()


def count(words: Words) -> Count:
    return len(words)


def report(text: str, n: Count) -> Sent:
    return Sent(text=f"{text}: {n}")


async def test_wiring_takes_steps_in_any_order():
    run = Run(MODEL)
    assert (await wire(report, count, split, start=str, goal=Sent)(run, "a b")).text == "a b: 2"
    assert run.trace.transitions[-1].input == {"str": "a b", "Words": ["a", "b"], "Count": 2}


async def test_two_branches_can_produce_the_goal():
    def send_apology(dropped: Dropped) -> Sent:
        return Sent(text="sorry")

    flow = wire(check, send, send_apology, start=Draft, goal=Sent)
    assert [(await flow(Run(MODEL), Draft(text=t))).text for t in "ax"] == ["a", "sorry"]


async def test_guard_disambiguates_two_producers():
    def brief(draft: Draft) -> Checked:
        return Checked("brief")

    def full(draft: Draft) -> Checked:
        return Checked("full")

    flow = wire(full, Rule(is_short, brief), send, start=Draft, goal=Sent)
    outputs = [(await flow(Run(MODEL), Draft(text=t))).text for t in ("a", "aaaa")]
    assert outputs == ["brief", "full"]


@pytest.mark.parametrize("order", [1, -1])
async def test_guard_is_evaluated_in_any_step_order(order):
    def send_as_is(text: str) -> Sent:
        return Sent(text=text)

    steps = [Rule(lambda text, n: n > 1, report), send_as_is, split, count][::order]
    assert (await wire(*steps, start=str, goal=Sent)(Run(MODEL), "a b")).text == "a b: 2"


def test_indistinguishable_types_and_defaulted_inputs_are_rejected():
    def length(n: int) -> Count: ...
    def optional(words: Words, n: Count | None = None) -> Sent: ...

    with pytest.raises(TypeError, match=r"length has the type Count.*those of int"):
        machine(length, start=int, end=Count)
    with pytest.raises(TypeError, match="optional would never get Count"):
        wire(split, count, report, Rule(bool, optional), start=str, goal=Sent)


async def test_machine_accepts_a_fallback_and_typed_rules():
    def drop(draft) -> Dropped:
        return Dropped()

    draft_flow = rules(otherwise(start, final=True), start=str, end=Draft)
    for fallback in (drop, Dropped()):
        failing_step = step(send_draft, simpler=lambda _: 1 / 0, retries=1, fallback=fallback)
        assert machine(draft_flow, failing_step, start=str, end=Sent | Dropped).compiled_rules[
            1
        ].targets == (*("Sent", "Dropped"),)


def test_unreachable_steps_are_reported():
    def both(checked: Checked, dropped: Dropped) -> Sent: ...
    def expand_count(n: Count) -> Words: ...

    with pytest.raises(ValueError, match=r"can never fire.*both"):
        wire(check, both, start=Draft, goal=Sent)
    with pytest.raises(ValueError, match=r"can never fire.*expand_count, count, report"):
        wire(expand_count, count, report, start=str, goal=Sent)


async def test_flows_and_wrapped_steps_keep_their_types():
    def count_partially(sent: Sent) -> Outcome[Count]:
        return partial(len(sent.text))

    inner = wire(split, count, report, start=str, goal=Sent, name="inner")
    run = Run(MODEL)
    assert (
        await machine(inner, step(count_partially, retries=1), start=str, end=Count)(run, "a") == 4
    )
    assert run.trace.transitions[-1].outcome == "partial"


CLASSES = "from pydantic import BaseModel\nclass A(BaseModel):\n  n: int{}\nclass B(A): ..."
STEPS = "def make(text: str) -> A: return A(n=1)\ndef use(a: A) -> B: return B(n=a.n)"


@pytest.mark.parametrize("build", [machine, wire])
async def test_class_redefinition_is_accepted_only_with_the_same_fields(build):
    namespace = {"__name__": "notebook"}

    def build_flow():
        end = {"end" if build is machine else "goal": namespace["B"]}
        return build(namespace["make"], namespace["use"], start=str, **end)

    for source in (CLASSES.format(""), STEPS, CLASSES.format("")):
        exec(source, namespace)
    old = build_flow()
    assert (await old(Run(MODEL), "")).n == 1
    exec(CLASSES.format("\n  extra: int = 0"), namespace)
    with pytest.raises(TypeError, match=r"step use has another definition of B.*extra.*run the"):
        build_flow()
    with pytest.raises(TypeError, match=r"step make has another definition of A.*extra"):
        await old(Run(MODEL), "")


def test_editing_a_step_changes_the_fingerprint():
    flows = [
        machine(step(f, retries=1), start=Draft, end=Sent)
        for f in (send_draft, send_copy, send_copy)
    ]
    assert (
        compute_fingerprint(flows[0])
        != compute_fingerprint(flows[1])
        == compute_fingerprint(flows[2])
    )


class Order(BaseModel):
    state_version: ClassVar[int] = 3
    cents: int

    @classmethod
    def migrate(cls, data, version):
        return {"cents": data["euros"] * 100} if version == 2 else None


def write_state_file(version, data, name="Order"):
    Path("s.json").write_text(
        json.dumps({"format": 1, "state": name, "version": version, "data": data})
    )
    return "s.json"


def test_an_older_state_is_migrated():
    assert load_state(write_state_file(2, {"euros": 3}), Order) == Order(cents=300)


@pytest.mark.parametrize(
    ("file", "error_pattern"),
    [
        ((1, {}), r"version 1 of Order, and Order.migrate\(data, version\) does not take 1"),
        ((4, {}), "this code has only version 3"),
        ((3, {"cents": 1, "tax": 2}), "does not fit version 3.*tax"),
        ((1, {}, "Draft"), "holds a Draft, not Order"),
        (("x", {}), "not a saved state"),
    ],
)
def test_incompatible_saved_state_is_rejected(file, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        load_state(write_state_file(*file), Order)


def test_state_version_declared_as_a_field_is_rejected():
    class Order(BaseModel):
        state_version: int = 2

    with pytest.raises(TypeError, match="ClassVar"):
        load_state(write_state_file(1, {}), Order)


def test_state_that_does_not_round_trip_is_not_saved():
    class Login(BaseModel):
        password: SecretStr

    with pytest.raises(ValueError, match="cannot hold all of this Login"):
        save_state(Login(password="hunter2"), "s.json")
    assert not Path("s.json").exists()
