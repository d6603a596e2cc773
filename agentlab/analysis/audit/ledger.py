"""The accounting of an audit: what each call cost, and which finding is credited with it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

import numpy as np

from agentlab.analysis.patterns.conversations import Conversation, Decision, assign_folds
from agentlab.models.pricing import Price, Pricing, calculate_cost
from agentlab.results.costs import calculate_usage
from agentlab.results.data import ResultsData, Trial
from agentlab.trace import Usage

FOLD_COUNT = 5
# Without a price, findings are ranked by these typical ratios, and no dollars are reported.
RELATIVE_PRICE = Price(input=1, output=4, cached=0.5)
_PROBE_TOKENS = 1_000
_EXAMPLE_COUNT = 3
Category = Literal["code", "waste", "caching"]


@dataclass(frozen=True)
class Rates:
    """The price of one token of each type."""

    input: float
    output: float
    cached: float
    cache_write: float


@dataclass(eq=False)
class Finding:
    """One proposed change, and what it saves in each conversation.

    Args:
        kind: The type of change, such as "lookup".
        category: The group of kinds that it belongs to.
        tool: The tool that it concerns, if any.
        statement: What was found and what to change.
        sketch: Python code for the change.
        is_advice: Whether its saving is left out of every total.
        savings: The model calls, tokens and cost that it saves, net of what it adds.
        action_count: How often its rule acted on held-out cases.
        correct_count: How many of those actions the model also took.
    """

    kind: str
    category: Category
    tool: str | None = None
    statement: str = ""
    sketch: str = ""
    is_advice: bool = False
    savings: dict[Conversation, list[float]] = field(default_factory=dict)
    action_count: int = 0
    correct_count: int = 0

    def add_saving(
        self, conversation: Conversation, calls: int, tokens: float, cost: float
    ) -> None:
        """Add `calls`, `tokens` and `cost`, which may be negative, to `conversation`."""
        totals = self.savings.setdefault(conversation, [0.0, 0.0, 0.0])
        totals[0] += calls
        totals[1] += tokens
        totals[2] += cost

    def count_action(self, is_correct: bool) -> None:
        """Count one action of the rule, and whether the model also took it."""
        self.action_count += 1
        self.correct_count += is_correct

    @property
    def call_count(self) -> int:
        """The number of model calls saved."""
        return round(sum(calls for calls, _, _ in self.savings.values()))

    @property
    def cost(self) -> float:
        """The net cost saved."""
        return sum(cost for _, _, cost in self.savings.values())

    def select_examples(self) -> list[Trial]:
        """Return trials of different cases in which the saving is largest."""
        trials: dict[str, Trial] = {}
        for conversation in sorted(self.savings, key=lambda item: -self.savings[item][2]):
            trials.setdefault(conversation.case, conversation.trial)
            if len(trials) == _EXAMPLE_COUNT:
                break
        return list(trials.values())


class Ledger:
    """The cost of each model call in `conversations`, and the calls that findings have removed.

    A finding is credited only with what earlier findings left, so savings can be added up.
    """

    def __init__(self, results: ResultsData, conversations: Sequence[Conversation]) -> None:
        decisions = [decision for item in conversations for decision in item.decisions]
        usage = calculate_usage([[decision.span] for decision in decisions], results.get_pricing)
        billed = usage["cost"].to_numpy()
        pricings = {name: results.get_pricing(name) for name in {d.span.model for d in decisions}}
        rates = {name: _probe_rates(pricing) for name, pricing in pricings.items()}
        is_priced = np.array([rates[decision.span.model] is not None for decision in decisions])
        is_unbilled = np.array([not decision.tokens for decision in decisions])
        self.has_dollars = bool((is_priced | is_unbilled | (billed > 0)).all())
        self.removed: set[Decision] = set()
        self.trimmed_tokens: dict[Decision, float] = {}
        self.costs: dict[Decision, float] = {}
        self.rates: dict[Decision, Rates] = {}
        # The ratio of a call's cost to its cost at `rates` without a cache.
        self._cost_ratios: dict[Decision, float] = {}
        relative_rates = _probe_rates(RELATIVE_PRICE)
        assert relative_rates
        for decision, billed_cost in zip(decisions, billed.tolist(), strict=True):
            known_rates = rates[decision.span.model] if self.has_dollars else None
            self._add_call(decision, known_rates or relative_rates, billed_cost)

    def _add_call(self, decision: Decision, rates: Rates, billed_cost: float) -> None:
        list_cost = decision.input_tokens * rates.input + decision.output_tokens * rates.output
        cost = list_cost - get_cached_tokens(decision) * (rates.input - rates.cached)
        if self.has_dollars and billed_cost > 0:
            cost = billed_cost
        self.rates[decision] = rates
        self.costs[decision] = cost
        self._cost_ratios[decision] = cost / list_cost if list_cost else 0.0

    def get_input_rate(self, decision: Decision) -> float:
        """Return the mean price that `decision` paid for an input token."""
        return self.rates[decision].input * self._cost_ratios[decision]

    def get_cache_rates(self, decision: Decision) -> tuple[float, float]:
        """Return the discount on a token read from the cache, and the premium on one written."""
        rates = self.rates[decision]
        scale = self._cost_ratios[decision] if not get_cached_tokens(decision) else 1.0
        return (rates.input - rates.cached) * scale, (rates.cache_write - rates.input) * scale

    def remove_call(self, finding: Finding, conversation: Conversation, decision: Decision) -> None:
        """Credit `finding` with the model call `decision`, unless it is already removed."""
        if decision not in self.removed:
            finding.add_saving(conversation, 1, decision.tokens, self.costs[decision])
            if not finding.is_advice:
                self.removed.add(decision)

    def trim_prompt(
        self, finding: Finding, conversation: Conversation, decision: Decision, size: float
    ) -> None:
        """Credit `finding` with `size` estimated tokens of the prompt of `decision`."""
        trimmed = self.trimmed_tokens.get(decision, 0.0)
        tokens = min(size * decision.token_scale, decision.input_tokens - trimmed)
        finding.add_saving(conversation, 0, tokens, tokens * self.get_input_rate(decision))
        if not finding.is_advice:
            self.trimmed_tokens[decision] = trimmed + tokens


class PromptCharges:
    """Prices text that stays in the prompts of `conversation`, other than those of `removed`."""

    def __init__(self, ledger: Ledger, conversation: Conversation, removed: set[Decision]) -> None:
        decisions = conversation.decisions
        scales = [0.0 if item in removed else item.token_scale for item in decisions]
        costs = (s * ledger.get_input_rate(item) for s, item in zip(scales, decisions, strict=True))
        self._conversation = conversation
        self._tokens = [0.0, *accumulate(scales)]
        self._costs = [0.0, *accumulate(costs)]

    def charge_tokens(self, finding: Finding, size: float, start: int, stop: int = -1) -> None:
        """Charge `finding` for `size` estimated tokens in the decisions from `start` to `stop`."""
        tokens = size * (self._tokens[stop] - self._tokens[start])
        cost = size * (self._costs[stop] - self._costs[start])
        finding.add_saving(self._conversation, 0, -tokens, -cost)


def get_cached_tokens(decision: Decision) -> int:
    """Return the input tokens of `decision` that were reported as read from a cache."""
    usage = decision.span.usage
    return (usage.cached or 0) if usage else 0


def group_by_fold(conversations: Iterable[Conversation]) -> list[list[Conversation]]:
    """Split `conversations` into up to `FOLD_COUNT` groups that share no case."""
    conversations = list(conversations)
    folds = assign_folds(conversations, FOLD_COUNT)
    groups = defaultdict(list)
    for conversation in conversations:
        groups[folds[conversation.case]].append(conversation)
    return [groups[fold] for fold in sorted(groups)]


def _probe_rates(pricing: Pricing | None) -> Rates | None:
    """Return the rates of `pricing`, or None if it is unknown or free."""
    size = _PROBE_TOKENS
    probes = [
        Usage(size, 0),
        Usage(0, size),
        Usage(size, 0, cached=size),
        Usage(size, 0, cache_write=size),
    ]
    rates = Rates(*((calculate_cost(pricing, probe, None) or 0.0) / size for probe in probes))
    return rates if rates.input or rates.output else None
