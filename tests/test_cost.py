"""What a variant is charged for, whatever the provider, the prompt cache or the variant order."""

import asyncio
import os
import random
from datetime import UTC, datetime

import genai_prices
import pytest
from helpers import asks
from stub import USAGE, get_last_message, make_error, make_reply

from agentlab import Case, Price, Results, compare
from agentlab.models.pricing import calculate_cost, find_billed_price, resolve_pricing
from agentlab.models.usage import estimate_tokens, read_usage
from agentlab.results import attribution
from agentlab.results.costs import calculate_usage
from agentlab.run.budget import Spending
from agentlab.trace import Span, Usage
from agentlab.views.progress import describe_spend

PRICE = Price(input=1, output=1, cached=0)
AT = datetime(2026, 12, 1, tzinfo=UTC)
CASES = [Case(id=f"c{index}", input=f"{index} " * 2_000) for index in range(4)]


def get_billed_cost(pricing, usage, **fields):
    call = Span("model", "", at=AT, usage=usage, **fields)
    return calculate_usage([[call]], lambda _: pricing)["cost"][0]


async def return_constant(run, question):
    return "yes"


@pytest.mark.parametrize(("tier", "ratio"), [("flex", 0.5), ("priority", 2), ("default", 1)])
def test_service_tier_scales_cost(tier, ratio):
    standard = get_billed_cost(resolve_pricing("gpt-5"), read_usage(USAGE))
    cost = get_billed_cost(resolve_pricing("gpt-5"), read_usage(USAGE, tier))
    assert cost == pytest.approx(standard * ratio)


def test_reasoning_tokens_have_their_own_rate():
    tokens = genai_prices.Usage(input_tokens=50, output_tokens=800, output_reasoning_tokens=700)
    expected = genai_prices.calc_price(tokens, "sonar-deep-research", provider_id="perplexity")
    pricing = resolve_pricing("perplexity:sonar-deep-research")
    cost = get_billed_cost(pricing, Usage(50, 800, reasoning=700))
    assert cost == pytest.approx(float(expected.total_price))


@pytest.mark.parametrize(
    "fields",
    [
        {"cost": 0.25},
        {"cost": {"total_cost": 0.25}},
        {"cost_in_usd_ticks": 2_500_000_000},
        {"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}},
    ],
)
def test_reported_cost_overrides_only_a_list_price(fields):
    usage = read_usage(USAGE | fields)
    list_price = find_billed_price("gpt-5", "https://api.openai.com/v1")
    for pricing, expected in [(None, 0.25), (list_price, 0.25), (PRICE, 1e-4)]:
        assert calculate_cost(pricing, usage, AT) == pytest.approx(expected)
        assert get_billed_cost(pricing, usage) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["whisper-1", "text-embedding-3-small", "openai:my-moderation"])
def test_entry_without_token_rates_is_not_a_price(name):
    with pytest.raises(ValueError, match="no price"):
        resolve_pricing(name)


@pytest.mark.parametrize("name", ["team-moderation-3b", "computer-use-7b"])
def test_substring_match_does_not_price_a_self_hosted_model(name):
    assert find_billed_price(name, "http://127.0.0.1:8000/v1") is None


def test_only_an_unsent_call_is_free():
    assert get_billed_cost(PRICE, None, status="cancelled", sent=False) == 0
    for status in ("cancelled", "endpoint_timeout", "bad_request"):
        assert get_billed_cost(PRICE, None, status=status) == pytest.approx(
            float("nan"), nan_ok=True
        )


async def test_variant_without_calls_is_free_on_an_unpriced_model(stub):
    stub.script(lambda request: "yes")
    results = await compare([asks, return_constant], CASES, model=stub.model())
    assert list(results.summary()["cost"].fillna(-1)) == [-1, 0]


async def test_variant_whose_calls_all_fail_has_unknown_cost(stub):
    async def send_rejected(run, question):
        return await run.ask("rejected")

    stub.script(
        lambda request: make_error(400) if get_last_message(request) == "rejected" else "yes"
    )
    results = await compare([asks, send_rejected], CASES, model=stub.model(price=PRICE))
    assert list(results.summary()["cost"].isna()) == [False, True]


async def test_cancelled_call_is_estimated_in_results_and_baseline(stub):
    async def cancel_first_call(run, question):
        task = asyncio.create_task(run.ask("slow"))
        while not stub.requests:
            await asyncio.sleep(0.01)
        task.cancel()
        return await run.ask("fast")

    stub.script(lambda request: make_reply("yes", delay=60 * (get_last_message(request) == "slow")))
    results = await compare([cancel_first_call], CASES[:1], model=stub.model(price=PRICE))
    results.save_baseline("baseline.json")
    for trials in (results.trials, Results.load("baseline.json").trials):
        assert trials["cost"][0] == pytest.approx(2e-4)
        assert trials["unmetered_calls"][0] == 1


async def test_cache_discount_is_independent_of_order_and_earlier_runs(stub):
    cached_documents = set()

    def respond(request):
        document = request["messages"][0]["content"]
        details = {"cached_tokens": 1_000 * (document in cached_documents)}
        cached_documents.add(document)
        usage = {"prompt_tokens": 1_010, "completion_tokens": 10, "prompt_tokens_details": details}
        return make_reply("yes", usage=usage)

    async def ask_once(run, document):
        return await run.ask("Signed?", system=document)

    async def ask_twice(run, document):
        await run.ask("Dated?", system=document)
        return await run.ask("Stamped?", system=document)

    stub.script(respond)
    options = {"model": stub.model(price=PRICE), "concurrency": 1}
    for index, variants in enumerate([[ask_once, ask_twice], [ask_twice, ask_once]]):
        results = await compare(variants, CASES, recording=f"run-{index}", **options)
        costs = results.summary()["cost"]
        assert costs["ask_once"] == pytest.approx(1_020e-6, rel=0.01)
        assert costs["ask_twice"] == pytest.approx(1_040e-6, rel=0.01)
    results.save_baseline("baseline.json")
    replayed = await compare(variants, CASES, recording="run-1", mode="replay", **options)
    assert list(replayed.trials["cost"]) == list(Results.load("baseline.json").trials["cost"])


def test_prefix_index_matches_exhaustive_search(monkeypatch):
    monkeypatch.setattr(attribution, "_BLOCK_SIZE", 2)
    generator = random.Random(0)
    texts = ["".join(generator.choices("ab", k=8)) for _ in range(100)]
    index = attribution._PrefixIndex()
    for count, text in enumerate(texts):
        prefixes = [os.path.commonprefix([text, other]) for other in texts[:count]]  # noqa: RUF071
        assert index.measure_prefix((text,)) == max(map(len, prefixes), default=0)
        index.add_prompt((text,))


def test_token_estimate_counts_chinese_and_ignores_images():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9_000}}
    assert estimate_tokens([{"content": "北京" * 50 + "word" * 10}]) == 110
    assert estimate_tokens([{"content": [{"type": "text", "text": "北京"}, image]}]) == 2


def test_progress_shows_a_borrowed_price():
    spend = Spending(5, 1_000)
    spend.add(100, 0.25, False)
    assert describe_spend(spend) == "100 tokens, about $0.250"
