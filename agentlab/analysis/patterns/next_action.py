"""Prediction of the model's very next action, by a reply template or by a classifier."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from agentlab.analysis.patterns.candidates import MIN_CASE_COUNT
from agentlab.analysis.patterns.conversations import Conversation, Decision, assign_folds
from agentlab.analysis.patterns.lookups import MinedRule
from agentlab.analysis.patterns.softmax import fit_classifier
from agentlab.loops.rules import (
    Event,
    LinearClassifier,
    ReplyTemplate,
    Rule,
    extract_features,
    fill_template,
    get_triggers,
    predict_label,
    propose_calls,
)

MODEL_LABEL = "model"  # the label of every action that no rule produces
MIN_ACTION_PRECISION = 0.9
_MAX_LABELS = 24
_THRESHOLD_FOLD_COUNT = 3
_MIN_PROBABILITY = 0.5
_PRECISION_TOLERANCE = 0.2  # how far the lower bound of a precision may be under its target
Example = tuple[Conversation, Decision]


@dataclass(frozen=True)
class NextActionModel:
    """A `classifier` whose labels are `MODEL_LABEL` and the indexes of `rules`, as text.

    A rule applies if its probability is at least `threshold`. Each rule's record is measured on
    held-out cases.
    """

    rules: list[MinedRule[Rule]]
    classifier: LinearClassifier
    threshold: float

    def predict_rule(self, events: Sequence[Event]) -> Rule | None:
        """Return the rule to apply after `events`, or None if the model should decide."""
        label, probability = predict_label(self.classifier, extract_features(events))
        if label == MODEL_LABEL or probability < self.threshold:
            return None
        return self.rules[int(label)].rule


def predicts_decision(rule: Rule, events: Sequence[Event], decision: Decision) -> bool | None:
    """Return whether `rule`, after `events`, does what `decision` did. None if it does nothing.

    Calls are correct only if `decision` made exactly those.
    """
    if isinstance(rule, ReplyTemplate):
        text = fill_template(rule, events)
        if text is None:
            return None
        return decision.reply is not None and decision.reply.text == text
    proposals = propose_calls(rule, events)
    if not proposals:
        return None
    return len(proposals) == len(decision.calls) and all(
        call.tool == rule.tool and call.arguments in proposals for call in decision.calls
    )


def list_examples(conversations: Iterable[Conversation]) -> list[Example]:
    """Return each decision of `conversations` that has a history and an action."""
    return [
        (conversation, decision)
        for conversation in conversations
        for decision in conversation.decisions
        if decision.index and (decision.calls or decision.reply)
    ]


def is_precise(outcomes: Sequence[tuple[str, bool]], min_precision: float) -> bool:
    """Return whether `outcomes`, pairs of case id and correctness, show `min_precision`.

    The interval treats each case as one observation.
    """
    from agentlab.results.statistics import compute_completion_interval

    case_count = len({case for case, _ in outcomes})
    if case_count < MIN_CASE_COUNT:
        return False
    precision = sum(is_correct for _, is_correct in outcomes) / len(outcomes)
    lower_bound, _ = compute_completion_interval(precision, case_count)
    return precision >= min_precision and bool(lower_bound >= min_precision - _PRECISION_TOLERANCE)


def select_templates(
    examples: Sequence[Example],
    candidates: Iterable[ReplyTemplate],
    min_precision: float = MIN_ACTION_PRECISION,
) -> list[MinedRule[ReplyTemplate]]:
    """Return the `candidates` that nearly always give the reply in `examples` when they apply.

    The first of the result that applies is the one to use. `min_precision` is as in `is_precise`.
    """
    remaining = _group_by_trigger(examples)
    selected = []
    for template in candidates:
        verdicts = _evaluate_rule(template, remaining[template.after])
        outcomes = [(example[0].case, verdict) for example, verdict in verdicts.items()]
        if is_precise(outcomes, min_precision):
            selected.append(MinedRule(template, *_summarize_outcomes(outcomes)))
            remaining[template.after] = [
                example for example in remaining[template.after] if example not in verdicts
            ]
    return selected


def fit_next_action(
    examples: Sequence[Example],
    candidates: Iterable[Rule],
    min_precision: float = MIN_ACTION_PRECISION,
) -> NextActionModel | None:
    """Fit a classifier that chooses among `candidates`. Return None if none is precise enough.

    The threshold is the lowest at which predictions for held-out cases of `examples` reach
    `min_precision`, as in `is_precise`.
    """
    verdicts = _select_label_rules(examples, candidates)
    if not verdicts:
        return None
    rules = list(verdicts)
    triggers = {rule.after for rule in rules}
    examples = [item for item in examples if triggers.intersection(_get_example_triggers(item))]
    cases = [conversation.case for conversation, _ in examples]
    labels = [
        next((str(n) for n, rule in enumerate(rules) if verdicts[rule].get(item)), MODEL_LABEL)
        for item in examples
    ]
    features = [extract_features(item.get_history(decision)) for item, decision in examples]
    fold_by_case = assign_folds((item for item, _ in examples), _THRESHOLD_FOLD_COUNT)
    predictions = []  # (probability, rule index, case, correctness), where the rule acts
    for fold in range(_THRESHOLD_FOLD_COUNT):
        is_training = [fold_by_case[case] != fold for case in cases]
        classifier = fit_classifier(
            list(compress(features, is_training)),
            list(compress(labels, is_training)),
            list(compress(cases, is_training)),
        )
        for row in (index for index, flag in enumerate(is_training) if not flag):
            label, probability = predict_label(classifier, features[row])
            if label != MODEL_LABEL and examples[row] in verdicts[rules[int(label)]]:
                is_correct = verdicts[rules[int(label)]][examples[row]]
                predictions.append((probability, int(label), cases[row], is_correct))
    for threshold in (percent / 100 for percent in range(round(100 * _MIN_PROBABILITY), 100, 5)):
        accepted = [prediction[1:] for prediction in predictions if prediction[0] >= threshold]
        if is_precise([(case, is_correct) for _, case, is_correct in accepted], min_precision):
            break
    else:
        return None
    mined_rules = [
        MinedRule(rule, *_summarize_outcomes([item[1:] for item in accepted if item[0] == index]))
        for index, rule in enumerate(rules)
    ]
    return NextActionModel(mined_rules, fit_classifier(features, labels, cases), threshold)


def _get_example_triggers(example: Example) -> tuple[str, ...]:
    conversation, decision = example
    return get_triggers(conversation.events[decision.index - 1])


def _group_by_trigger(examples: Iterable[Example]) -> dict[str, list[Example]]:
    groups: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        for trigger in _get_example_triggers(example):
            groups[trigger].append(example)
    return groups


def _evaluate_rule(rule: Rule, examples: Iterable[Example]) -> dict[Example, bool]:
    """Return whether `rule` is correct, for each of `examples` in which it acts."""
    verdicts = {}
    for conversation, decision in examples:
        verdict = predicts_decision(rule, conversation.get_history(decision), decision)
        if verdict is not None:
            verdicts[conversation, decision] = verdict
    return verdicts


def _summarize_outcomes(outcomes: Sequence[tuple[str, bool]]) -> tuple[int, float, int]:
    """Return the support, precision and case count of pairs of case id and correctness."""
    correct_counts = Counter(case for case, is_correct in outcomes if is_correct)
    support = correct_counts.total()
    return support, support / max(1, len(outcomes)), len(correct_counts)


def _select_label_rules(
    examples: Sequence[Example], candidates: Iterable[Rule]
) -> dict[Rule, dict[Example, bool]]:
    """Greedily select the `candidates` that explain the most `examples`, with their verdicts."""
    groups = _group_by_trigger(examples)
    by_action: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for trigger, group in groups.items():
        for example in group:
            by_action[trigger, example[1].calls[0].tool if example[1].calls else ""].append(example)
    unexplained = {}
    for rule in candidates:
        tool = "" if isinstance(rule, ReplyTemplate) else rule.tool
        verdicts = _evaluate_rule(rule, by_action[rule.after, tool])
        unexplained[rule] = {example for example, is_correct in verdicts.items() if is_correct}
    selected: dict[Rule, dict[Example, bool]] = {}
    while unexplained and len(selected) < _MAX_LABELS:
        best = max(unexplained, key=lambda rule: len(unexplained[rule]))
        explained = unexplained.pop(best)
        if len({conversation.case for conversation, _ in explained}) >= MIN_CASE_COUNT:
            selected[best] = _evaluate_rule(best, groups[best.after])
            for remaining in unexplained.values():
                remaining -= explained
    return selected
