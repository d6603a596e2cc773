import asyncio
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import Sum, asks
from stub import get_last_message, make_reply

from agentlab import Model, Price, compare, playground
from agentlab.cases.case import Case

MARKUP = "<b id=odd>$1 or $2</b></script>"


def echo_messages(request):
    return " / ".join(message["content"] for message in request["messages"])


def make_prompted_variant(prompts):
    async def follows(run, question):
        return await run.ask(question, system=prompts["system"])

    return follows


async def wait_for_answers(widget):
    with suppress(Exception, asyncio.CancelledError):
        await widget.running
    await asyncio.sleep(0)
    assert not widget.run.disabled and widget.stop.disabled
    return widget.answers.value


async def click_run(widget):
    widget.run.click()
    return await wait_for_answers(widget)


async def test_model_is_called_only_after_run_is_clicked(stub):
    async def twice(run, question):
        return await run.ask(await run.ask(question))

    stub.script(lambda request: get_last_message(request) + "!")
    widget = playground([asks, twice], model=stub.model(price=Price(input=1, output=2)), input="a")
    await asyncio.sleep(0)
    assert not stub.requests and not Path(".agentlab").exists()
    widget.input.value = "hello"
    widget.run.click()
    html = await click_run(widget)  # a double click
    assert [trial.output for trial in widget.results.runs] == ["hello!", "hello!!"]
    cells = "".join(html.split())
    assert "<th>twice</th><td>hello!!</td><td>200</td><td>2</td><td>$0.220</td>" in cells
    assert html.count('class="timeline"') == 2 and "3 live calls" in html
    assert "live call" not in await click_run(widget) and len(stub.requests) == 3
    assert Path(".agentlab/.gitignore").exists()
    assert repr(widget) == "Playground: asks, twice on scripted"


async def test_an_edit_lasts_for_one_run(stub):
    stub.script(echo_messages)
    prompts = {"system": "Be brief."}
    variants = [make_prompted_variant(prompts)]
    model = stub.model()
    widget = playground(variants, model=model, input="hi", prompts=prompts)
    widget.prompts["system"].value = "Be kind."
    assert "No request held" not in await click_run(widget)
    assert widget.results.runs[0].output == "Be kind. / hi"
    later = await compare(variants, [Case(id="c", input="hi")], model=model)
    assert later.runs[0].output == "Be brief. / hi"


async def test_unused_prompt_edit_is_reported(stub):
    widget = playground([asks], model=stub.model(), input="hi", prompts={"system": "Be brief."})
    widget.prompts["system"].value = "Be kind."
    assert "No request held the edited system" in await click_run(widget)


@pytest.mark.parametrize("in_flight", [False, True])
async def test_stop_restores_the_prompts(stub, in_flight):
    stub.script(make_reply("late", delay=30))
    prompts = {"system": "Be brief."}
    widget = playground(
        [make_prompted_variant(prompts)], model=stub.model(), input="hi", prompts=prompts
    )
    widget.prompts["system"].value = "Be kind."
    widget.run.click()
    while in_flight and not stub.requests:
        await asyncio.sleep(0.01)
    widget.stop.click()
    assert prompts == {"system": "Be brief."}
    assert "Stopped" in await wait_for_answers(widget)


async def test_two_playgrounds_do_not_keep_each_others_edits(stub):
    stub.script(echo_messages)
    prompts = {"system": "Be brief."}
    options = {"model": stub.model(), "input": "hi", "prompts": prompts}
    first, second = (playground([make_prompted_variant(prompts)], **options) for _ in range(2))
    first.prompts["system"].value = "One."
    second.prompts["system"].value = "Two."
    first.run.click()
    await click_run(second)
    assert "Stopped" in await wait_for_answers(first)
    assert second.results.runs[0].output == "Two. / hi" and prompts == {"system": "Be brief."}


async def test_errors_are_shown(stub, monkeypatch):
    async def broken(run, question):
        raise KeyError("no such thing")

    assert "no such thing" in await click_run(playground([broken, asks], model=stub.model()))
    prompts = {"system": "Be brief."}
    widget = playground([asks], model=stub.model(retries=0), input="new", prompts=prompts)
    widget.prompts["system"].value = "Be kind."
    stub.stop()
    assert "ModelUnavailable" in await click_run(widget)
    monkeypatch.setenv("AGENTLAB_MODE", "replay")
    assert "ReplayMiss" in await click_run(widget)
    assert prompts == {"system": "Be brief."}


async def test_an_input_keeps_its_type_and_each_variant_gets_a_world(stub):
    async def adds(run, terms):
        run.world.append(terms.a + terms.b)
        return run.world

    variants = {"one": adds, "two": adds}
    widget = playground(variants, model=stub.model(), input=Sum(a=1, b=2), world=list)
    widget.input.value = '{"a": 4, "b": 5}'
    await click_run(widget)
    assert [trial.output for trial in widget.results.runs] == [[9], [9]]
    widget.input.value = "four and five"
    assert "Invalid JSON" in await click_run(widget)


async def test_markup_is_escaped(stub):
    stub.script(echo_messages)
    widget = playground({MARKUP: asks}, model=stub.model(), input=MARKUP, prompts={MARKUP: "a"})
    widget.prompts[MARKUP].value = "edited"
    for html in (await click_run(widget), widget._repr_mimebundle_()["text/html"]):
        assert "<b id=odd>" not in html and "&lt;b id=odd&gt;" in html


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "local"}, "must be a Model"),
        ({"prompts": "Be brief."}, "dict of name to text"),
        ({"prompts": {"examples": [1]}}, "dict of name to text"),
    ],
)
def test_invalid_arguments_raise_immediately(options, message):
    with pytest.raises(TypeError, match=message):
        playground([asks], **{"model": Model("local")} | options)
