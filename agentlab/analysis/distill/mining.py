"""Mining of a rule policy from episodes, before any threshold is chosen."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from agentlab.analysis.distill.agreement import agrees_with_step, reply_agrees
from agentlab.analysis.distill.conditions import (
    find_open_facts,
    fit_clauses,
    fit_facts,
    fit_vocabulary,
    remove_doubtful_values,
)
from agentlab.analysis.distill.episodes import Episode, Step
from agentlab.analysis.patterns.candidates import (
    MIN_CASE_COUNT,
    CandidateFinder,
    find_reply_candidates,
)
from agentlab.analysis.patterns.softmax import fit_classifier
from agentlab.loops.rule_conditions import Allowed, Vocabulary, matches_facts
from agentlab.loops.rule_policy import (
    HAND_OVER_TOOL,
    REPLY_LABEL,
    Rule,
    RulePolicy,
    fill_answer,
    list_features,
    propose_new_calls,
)
from agentlab.loops.rules import CallRule, Constant, Field, LinearClassifier, Match, ReplyTemplate
from agentlab.loops.step_policy import Proposal

MIN_CONFIDENCE = 0.5
_MAX_TEMPLATES_PER_TRIGGER = 24
_MAX_CLASSIFIER_FEATURES = 60
_MODEL_LABEL = "(model)"  # It has parentheses so that no tool can have this name.
_HAND_OVER_ARGUMENTS = (("reason", Constant("Similar requests were handed over.")),)


@dataclass
class PolicyMiner:
    """Mines policies. It caches what several folds share.

    Args:
        tools: The names of the loop's tools.
        read_only_tools: The tools that change nothing. Any other is treated as a write.
        exact_replies: Whether a template must reproduce the model's replies exactly.
    """

    tools: Collection[str]
    read_only_tools: Collection[str]
    exact_replies: bool
    _finder: CandidateFinder = field(default_factory=CandidateFinder)
    _templates: dict[Step, list[ReplyTemplate]] = field(default_factory=dict)
    _agreements: dict[tuple[str, Step], bool] = field(default_factory=dict)

    def is_correct(self, proposal: Proposal, step: Step) -> bool:
        """Return whether `proposal` agrees with the model's action in `step`."""
        is_read = proposal.tool in self.read_only_tools
        return agrees_with_step(proposal, step, is_read, self.exact_replies)

    def mine_policy(self, episodes: Sequence[Episode]) -> RulePolicy:
        """Return the policy of every rule that `episodes` support, at the lowest threshold."""
        steps_by_trigger: dict[str, list[Step]] = defaultdict(list)
        for episode in episodes:
            for step in episode.steps:
                steps_by_trigger[step.trigger].append(step)
        open_facts = find_open_facts(step for episode in episodes for step in episode.steps)
        calls = self._select_calls(episodes, steps_by_trigger)
        sources = [source for action in calls for _, source in action.arguments]
        vocabulary = fit_vocabulary(
            episodes, [item for item in sources if isinstance(item, Match) and not item.tool]
        )
        rules = [
            self._build_call_rule(
                action, steps, steps_by_trigger[action.after], vocabulary, open_facts
            )
            for action, steps in calls.items()
        ]
        classifiers = {}
        for trigger, steps in sorted(steps_by_trigger.items()):
            replies = [step for step in steps if step.reply and len(step.history) > 1]
            rules += self._select_templates(replies, open_facts)
            if any(rule.action.after == trigger for rule in rules):
                labels = [self._get_label(step, rules) for step in steps]
                if len(set(labels)) > 1:
                    classifiers[trigger] = _fit_small_classifier(steps, labels)
        return RulePolicy(sorted(self.tools), rules, vocabulary, classifiers)

    def _select_calls(
        self, episodes: Sequence[Episode], steps_by_trigger: dict[str, list[Step]]
    ) -> dict[CallRule, list[Step]]:
        """Return the best rule for each trigger and tool, with the steps that it reproduces."""
        candidates = self._finder.find_call_rules([item.conversation for item in episodes], 48)
        candidates = [
            action for action in candidates if action.when != "first" and action.tool in self.tools
        ]
        candidates += [
            CallRule(HAND_OVER_TOOL, trigger, _HAND_OVER_ARGUMENTS) for trigger in steps_by_trigger
        ]
        best: dict[tuple[str, str], tuple[tuple[int, ...], CallRule, list[Step]]] = {}
        for action in candidates:
            supporting = []
            error_count = 0
            proposal_count = 0
            for step in steps_by_trigger.get(action.after, ()):
                calls = propose_new_calls(action, step.history)
                proposal_count += len(calls)
                if calls and step.calls and step.calls[0].tool == action.tool:
                    if self.is_correct(Proposal("", action.tool, calls[0]), step):
                        supporting.append(step)
                    else:
                        error_count += 1
            # Among equally accurate rules, prefer variable sources, then specific patterns.
            constant_count = sum(isinstance(source, Constant) for _, source in action.arguments)
            score = (len(supporting) - error_count, -constant_count, -proposal_count)
            key = (action.after, action.tool)
            if count_cases(supporting) >= MIN_CASE_COUNT and (
                key not in best or score > best[key][0]
            ):
                best[key] = (score, action, supporting)
        keys = sorted(best, key=lambda key: (key[0] != "user", key))
        return {best[key][1]: best[key][2] for key in keys}

    def _build_call_rule(
        self,
        action: CallRule,
        steps: list[Step],
        trigger_steps: list[Step],
        vocabulary: Vocabulary,
        open_facts: set[str],
    ) -> Rule:
        rule = Rule(f"{action.tool} after {action.after}", action, MIN_CONFIDENCE)
        if action.tool in self.read_only_tools:
            return rule
        rule = replace(rule, facts=fit_facts(steps, open_facts))
        if action.tool == HAND_OVER_TOOL:
            return rule
        clauses, requests = fit_clauses(action, steps, trigger_steps, vocabulary)
        return replace(rule, clauses=clauses, requests=requests)

    def _select_templates(self, steps: list[Step], open_facts: set[str]) -> Iterator[Rule]:
        """Yield reply rules for `steps`, each the one that explains most of the remaining steps."""
        for step in steps:
            if step not in self._templates:
                self._templates[step] = find_reply_candidates(step.reply or "", step.history)
        counts = Counter(template for step in steps for template in self._templates[step])
        candidates = [template for template, _ in counts.most_common(_MAX_TEMPLATES_PER_TRIGGER)]
        remaining = steps
        rule_count = 0
        while candidates:
            fits = {
                item: self._fit_template(item, remaining, steps, open_facts) for item in candidates
            }
            candidates = [item for item in candidates if fits[item][1] >= MIN_CASE_COUNT]
            if candidates:
                best = max(
                    candidates, key=lambda item: (fits[item][1], counts[item], len(item.parts))
                )
                facts = fits[best][0]
                rule_count += 1
                yield Rule(f"reply {rule_count} after {best.after}", best, MIN_CONFIDENCE, facts)
                candidates.remove(best)
                remaining = [step for step in remaining if not matches_facts(step.facts, facts)]

    def _fit_template(
        self,
        template: ReplyTemplate,
        remaining: list[Step],
        steps: list[Step],
        open_facts: set[str],
    ) -> tuple[dict[str, Allowed], int]:
        """Return the facts under which `template` holds, and its number of cases in `remaining`.

        `remaining` are those of `steps` that no earlier template covers.
        """
        supporting = [step for step in remaining if self._template_agrees(template, step)]
        if count_cases(supporting) < MIN_CASE_COUNT:
            return {}, 0
        others = [step for step in steps if not self._template_agrees(template, step)]
        quoted_facts = [
            ".".join([part.tool, *(key if isinstance(key, str) else "*" for key in part.path)])
            for part in template.parts
            if isinstance(part, Field)
        ]
        facts = fit_facts(supporting, open_facts, quoted_facts)
        opposing = [step for step in others if matches_facts(step.facts, facts)]
        bounded = facts | {
            name: allowed
            for name, allowed in fit_facts(supporting, open_facts).items()
            if not isinstance(allowed, list)
        }
        if not all(matches_facts(step.facts, bounded) for step in opposing):
            facts = bounded  # The wording depends on a quoted number.
            opposing = [step for step in opposing if matches_facts(step.facts, facts)]
        for name in facts.keys() - quoted_facts:
            facts[name] = remove_doubtful_values(facts[name], name, supporting, opposing)
        return facts, count_cases([s for s in supporting if matches_facts(s.facts, facts)])

    def _template_agrees(self, template: ReplyTemplate, step: Step) -> bool:
        answer = fill_answer(template, step.history)
        if answer is None:
            return False
        if (answer, step) not in self._agreements:
            self._agreements[answer, step] = reply_agrees(answer, step, self.exact_replies)
        return self._agreements[answer, step]

    def _get_label(self, step: Step, rules: list[Rule]) -> str:
        """Return the label of the action in `step`, unless its rule would get that action wrong."""
        label = step.calls[0].tool if step.calls else REPLY_LABEL
        for rule in rules:
            action = rule.action
            if (action.after, rule.label) != (step.trigger, label):
                continue
            if isinstance(action, CallRule):
                calls = propose_new_calls(action, step.history)
                is_correct = not calls or self.is_correct(Proposal("", label, calls[0]), step)
                return label if is_correct else _MODEL_LABEL
            if matches_facts(step.facts, rule.facts or {}):
                return label if self._template_agrees(action, step) else _MODEL_LABEL
        return label


def count_cases(steps: Sequence[Step]) -> int:
    """Return the number of distinct cases of `steps`."""
    return len({step.case for step in steps})


def _fit_small_classifier(steps: list[Step], labels: list[str]) -> LinearClassifier:
    """Fit a classifier, then fit it again on the features with the largest weights."""
    features = [list_features(step.history) for step in steps]
    cases = [step.case for step in steps]
    classifier = fit_classifier(features, labels, cases)
    weights = classifier.weights
    if len(weights) <= _MAX_CLASSIFIER_FEATURES:
        return classifier
    ranked = sorted(weights, key=lambda name: (-max(map(abs, weights[name])), name))
    kept = set(ranked[:_MAX_CLASSIFIER_FEATURES])
    return fit_classifier(
        [[name for name in row if name in kept] for row in features], labels, cases
    )
