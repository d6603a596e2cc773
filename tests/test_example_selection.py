import pytest
from helpers import add, make_cases
from stub import make_error, make_reply

from agentlab import StudyError, Tools, react, select_examples

EXAMPLES = [(f"input {word}", f"label {word}") for word in "abcdefgh"]


async def classify(run, text, examples):
    return await run.ask(text, examples=examples)


def make_responder(*required_words):
    def respond(request):
        prompt = str(request["messages"])
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 1, "total_tokens": 0}
        is_correct = all(f"label {word}" in prompt for word in required_words)
        return make_reply("ok" if is_correct else "wrong", usage=usage)

    return respond


async def test_only_the_examples_that_cases_need_are_kept_and_a_rerun_is_free(stub):
    stub.script(make_responder("c", "g"))
    options = {"model": stub.model(), "max_calls": 200}
    selection = await select_examples(classify, EXAMPLES, make_cases(12), **options)
    assert selection.examples == [EXAMPLES[2], EXAMPLES[6]]
    request_count = len(stub.requests)
    replayed = await select_examples(classify, EXAMPLES, make_cases(12), mode="replay", **options)
    assert (replayed.summary, len(stub.requests)) == (selection.summary, request_count)


@pytest.mark.parametrize("max_calls", [1, 39, 40, 55])
async def test_the_call_budget_is_never_exceeded(stub, max_calls):
    stub.script(make_responder("c", "g"))
    selection = await select_examples(
        classify, EXAMPLES, make_cases(30), model=stub.model(), max_calls=max_calls
    )
    assert len(stub.requests) <= selection.calls <= max_calls
    assert {2, 6} <= set(selection.indexes)
    assert ("unchanged" in selection.summary) == (max_calls < 40)


async def test_unused_tools_are_dropped_unless_an_example_calls_them(stub):
    def negate(value: int) -> int:
        return -value

    async def agent(run, text, examples, tools):
        return await react(run, text, tools, examples=examples)

    stub.script(make_responder("a"))
    examples = [("1 + 1", [("add", {"a": 1, "b": 1}, 2)], "label a")]
    selection = await select_examples(
        agent, examples, make_cases(10), tools=Tools(add, negate), model=stub.model(), max_calls=80
    )
    assert [member.name for member in selection.tools] == ["add"]
    assert selection.examples == examples


async def test_an_outage_is_not_a_reason_to_drop_examples(stub):
    stub.script(*[make_responder()] * 12, make_error(401))
    with pytest.raises(StudyError):
        await select_examples(classify, EXAMPLES, make_cases(12), model=stub.model(), max_calls=99)


async def test_a_variant_without_an_examples_parameter_is_rejected(stub):
    with pytest.raises(TypeError, match=r"f\(run, input, examples\)"):
        await select_examples(lambda run, text: text, [], [], model=stub.model(), max_calls=9)
