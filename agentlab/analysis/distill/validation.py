"""Cross-validation of mined rules, which chooses their thresholds and rejects imprecise ones."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from agentlab.analysis.distill.episodes import Episode, Step
from agentlab.analysis.distill.mining import PolicyMiner
from agentlab.analysis.patterns.candidates import MIN_CASE_COUNT
from agentlab.analysis.patterns.conversations import assign_folds
from agentlab.analysis.patterns.next_action import is_precise
from agentlab.loops.rule_policy import HAND_OVER_TOOL, REPLY_LABEL, Rule, RulePolicy
from agentlab.loops.rules import CallRule

Kind = Literal["read", "reply", "hand_over", "write"]
MIN_WRITE_CASES = 10
_THRESHOLDS = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5)
_MIN_WRITE_CONFIDENCE = 0.8
_LARGE_EPISODE_COUNT = 300  # From here on, 3 folds leave enough episodes for training.


@dataclass(frozen=True)
class Prediction:
    """A rule's action on the held-out `step`, with its `confidence`.

    `is_correct` is None for a step of a failed trial, which shows no correct action.
    """

    step: Step
    confidence: float
    is_correct: bool | None


@dataclass(frozen=True)
class ValidatedRule:
    """`rule`, with its `predictions` on held-out cases at or above its threshold."""

    rule: Rule
    predictions: list[Prediction]

    @property
    def outcomes(self) -> list[tuple[str, bool]]:
        """The case id and correctness of each prediction that can be checked."""
        checked = (item for item in self.predictions if item.is_correct is not None)
        return [(item.step.case, bool(item.is_correct)) for item in checked]

    @property
    def support(self) -> int:
        """The number of held-out cases in which the rule agreed with the model."""
        return len({case for case, is_correct in self.outcomes if is_correct})

    @property
    def precision(self) -> float:
        """The fraction of the rule's held-out actions that agreed with the model."""
        outcomes = self.outcomes
        return sum(is_correct for _, is_correct in outcomes) / max(1, len(outcomes))


def get_kind(rule: Rule) -> Kind:
    """Return the kind of action of the mined `rule`."""
    if rule.label == REPLY_LABEL:
        return "reply"
    if rule.label == HAND_OVER_TOOL:
        return "hand_over"
    return "read" if rule.clauses is None else "write"


def fit_policy(
    miner: PolicyMiner, episodes: Sequence[Episode], min_precision: float
) -> tuple[RulePolicy, list[ValidatedRule]]:
    """Return the policy of the rules that reach `min_precision` on held-out `episodes`.

    Everything is mined again for each fold, so no rule is scored on a case that it has seen.
    """
    fold_count = 10 if len(episodes) < _LARGE_EPISODE_COUNT else 3
    folds = assign_folds((episode.conversation for episode in episodes), fold_count)
    predictions: dict[Hashable, list[Prediction]] = defaultdict(list)
    for fold in range(fold_count):
        training = [item for item in episodes if item.passed and folds[item.case] != fold]
        held_out = [item for item in episodes if folds[item.case] == fold]
        if training and held_out:
            for rule, prediction in iter_predictions(miner, miner.mine_policy(training), held_out):
                predictions[_get_rule_key(rule)].append(prediction)
    policy = miner.mine_policy([episode for episode in episodes if episode.passed])
    mined = [ValidatedRule(rule, predictions[_get_rule_key(rule)]) for rule in policy.rules]
    writes = [item for item in mined if get_kind(item.rule) == "write"]
    others = [item for item in mined if get_kind(item.rule) != "write"]
    precise = _choose_threshold(writes, True, 1.0) + _choose_threshold(others, False, min_precision)
    accepted = {item.rule.name: item for item in precise}
    validated = [accepted[rule.name] for rule in policy.rules if rule.name in accepted]
    triggers = {item.rule.action.after for item in validated}
    classifiers = {name: item for name, item in policy.classifiers.items() if name in triggers}
    rules = [item.rule for item in validated]
    return replace(policy, rules=rules, classifiers=classifiers), validated


def iter_predictions(
    miner: PolicyMiner, policy: RulePolicy, episodes: Sequence[Episode]
) -> Iterator[tuple[Rule, Prediction]]:
    """Yield each rule of `policy` that holds at a step of `episodes`, with its outcome.

    A rule is scored even if an earlier one holds too, since that one may be rejected.
    """
    for episode in episodes:
        for step in episode.steps:
            for rule, proposal in policy.iter_proposals(step.history):
                agrees = miner.is_correct(proposal, step)
                is_correct: bool | None = agrees
                if not episode.passed:
                    # The write may be what failed the trial, so repeating it counts as an error.
                    is_correct = False if agrees and get_kind(rule) == "write" else None
                yield rule, Prediction(step, proposal.confidence, is_correct)


def _get_rule_key(rule: Rule) -> Hashable:
    """Return what identifies `rule` across folds, in which a call's patterns may differ."""
    return rule.name if isinstance(rule.action, CallRule) else rule.action


def _choose_threshold(
    rules: list[ValidatedRule], is_write: bool, min_precision: float
) -> list[ValidatedRule]:
    """Return the precise `rules`, at the threshold at which they take most steps correctly.

    Each rule must reach `min_precision`, and together they must have enough cases to show it.
    Among equally good thresholds, the highest is chosen.
    """
    min_support = MIN_WRITE_CASES if is_write else MIN_CASE_COUNT
    best: list[ValidatedRule] = []
    best_count = 0
    for threshold in _THRESHOLDS:
        if is_write and threshold < _MIN_WRITE_CONFIDENCE:
            break
        candidates = [
            ValidatedRule(
                replace(item.rule, min_confidence=threshold),
                [
                    prediction
                    for prediction in item.predictions
                    if prediction.confidence >= threshold
                ],
            )
            for item in rules
        ]
        kept = [c for c in candidates if c.support >= min_support and c.precision >= min_precision]
        outcomes = [outcome for item in kept for outcome in item.outcomes]
        correct_count = sum(is_correct for _, is_correct in outcomes)
        if correct_count > best_count and is_precise(outcomes, min_precision):
            best = kept
            best_count = correct_count
    return best
