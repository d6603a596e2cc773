"""Cross-validation by case of the rules with which code could make the model's calls."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import filterfalse, takewhile

from agentlab.analysis.audit import sketches
from agentlab.analysis.audit.argument_requests import find_argument_requests, select_request
from agentlab.analysis.audit.ledger import Finding, Ledger, PromptCharges, group_by_fold
from agentlab.analysis.audit.prefetching import HeldOutFold, find_prefetches
from agentlab.analysis.patterns import next_action
from agentlab.analysis.patterns.candidates import CandidateFinder
from agentlab.analysis.patterns.conversations import Conversation, Decision, interleave_cases
from agentlab.analysis.patterns.lookups import LookupMiner, measure_mean_call_tokens
from agentlab.loops.rules import CallRule, ReplyTemplate, Rule, propose_calls

# Rules are mined on a sample, so that only their evaluation grows with the log.
_SAMPLE_CALL_COUNT = 5_000
_MIN_SAMPLE_CONVERSATIONS = 50
_MAX_SKETCHED_RULES = 3
_MAX_ADVICE_RULES = 8  # for each tool
_PLACEHOLDER_FRACTION = 0.9


@dataclass
class _Fold:
    """The `held_out` conversations, and the candidates from the `training` ones."""

    training: list[Conversation]
    held_out: list[Conversation]
    call_rules: list[CallRule]
    templates: list[ReplyTemplate]


def find_code_calls(
    conversations: Sequence[Conversation], read_only_tools: Collection[str], ledger: Ledger
) -> list[Finding]:
    """Return the findings for `conversations`, and remove their model calls from `ledger`.

    Only tools in `read_only_tools` are called or answered for. The others get advice.
    """
    sample = _sample_conversations(conversations)
    finder = CandidateFinder()
    folds = []
    for held_out in group_by_fold(conversations):
        held_out_cases = {conversation.case for conversation in held_out}
        training = [item for item in sample if item.case not in held_out_cases]
        templates = _drop_placeholders(finder.find_templates(training), training)
        folds.append(_Fold(training, held_out, finder.find_call_rules(training), templates))
    audit = _CrossValidation(folds, read_only_tools, measure_mean_call_tokens(sample), ledger)
    return [
        *audit.find_lookups(),
        *audit.find_templates(),
        *audit.find_next_actions(),
        *audit.find_lookup_advice(),
    ]


def _sample_conversations(conversations: Sequence[Conversation]) -> list[Conversation]:
    """Return a deterministic sample that has as many different cases as possible."""
    sample: list[Conversation] = []
    call_count = 0
    for conversation in interleave_cases(conversations):
        if call_count >= _SAMPLE_CALL_COUNT and len(sample) >= _MIN_SAMPLE_CONVERSATIONS:
            break
        sample.append(conversation)
        call_count += len(conversation.decisions)
    return sample


def _drop_placeholders(
    templates: list[ReplyTemplate], conversations: list[Conversation]
) -> list[ReplyTemplate]:
    """Omit a fixed text that is most of all replies, as it is in a log with redacted replies."""
    counts = Counter(
        event.text for item in conversations for event in item.events if event.kind == "reply"
    )
    placeholders = [
        (text,)
        for text, count in counts.most_common(1)
        if count > _PLACEHOLDER_FRACTION * counts.total()
    ]
    return [template for template in templates if template.parts not in placeholders]


def _mine_fold(miner: LookupMiner, fold: _Fold, candidates: list[CallRule]) -> HeldOutFold:
    rules = [mined.rule for mined in miner.select_rules(fold.training, candidates)]
    indexes = list(map(miner.get_index, fold.held_out)) if rules else []
    results = defaultdict(list)
    for conversation in fold.training:
        for event in conversation.events:
            if event.kind == "tool" and event.ok:
                results[event.tool].append(event)
    return HeldOutFold(rules, indexes, results)


class _CrossValidation:
    """Selects rules on each of `folds`, and credits them in `ledger` on its held-out cases."""

    def __init__(
        self,
        folds: list[_Fold],
        read_only_tools: Collection[str],
        call_tokens: dict[str, float],
        ledger: Ledger,
    ) -> None:
        self._folds = folds
        self._read_only_tools = read_only_tools
        self._call_tokens = call_tokens
        self._ledger = ledger

    def find_lookups(self) -> list[Finding]:
        """Return the findings for look-ups of read-only tools, and for requests for arguments."""
        miner = LookupMiner(self._read_only_tools)
        lookups = []
        requests = []
        for fold in self._folds:
            lookups.append(_mine_fold(miner, fold, list(filter(self._is_allowed, fold.call_rules))))
            requests.append((select_request(lookups[-1].rules, fold.training), fold.held_out))
        findings = find_prefetches(lookups, self._ledger, is_advice=False)
        return findings + find_argument_requests(requests, self._read_only_tools, self._ledger)

    def find_lookup_advice(self) -> list[Finding]:
        """Return the look-ups that the other tools would allow, if no tool had any effect."""
        miner = LookupMiner(self._call_tokens.keys())
        lookups = []
        for fold in self._folds:
            by_tool = defaultdict(list)
            for rule in filterfalse(self._is_allowed, fold.call_rules):
                by_tool[rule.tool].append(rule)
            candidates = [rule for rules in by_tool.values() for rule in rules[:_MAX_ADVICE_RULES]]
            lookups.append(_mine_fold(miner, fold, candidates))
        return find_prefetches(lookups, self._ledger, is_advice=True)

    def find_templates(self) -> list[Finding]:
        """Return a finding for each trigger after which the reply is a template."""
        findings: dict[str, Finding] = {}
        usage: dict[str, Counter[Rule]] = {}
        for fold, training_examples in self._list_training_examples():
            selected = next_action.select_templates(training_examples, fold.templates)
            for conversation, decision in self._list_examples(fold.held_out if selected else []):
                events = conversation.get_history(decision)
                for template in (mined.rule for mined in selected):
                    verdict = next_action.predicts_decision(template, events, decision)
                    if verdict is None:
                        continue
                    if template.after not in findings:
                        findings[template.after] = self._create_template_finding(template)
                    usage.setdefault(template.after, Counter())[template] += 1
                    self._credit_action(findings[template.after], conversation, decision, verdict)
                    break
        for trigger, finding in findings.items():
            finding.sketch = sketches.sketch_rules(_get_most_used(usage[trigger]))
        return list(findings.values())

    def find_next_actions(self) -> list[Finding]:
        """Return a finding for each tool, and one for replies, that a classifier predicts."""
        findings: dict[str | None, Finding] = {}
        usage: dict[str | None, Counter[Rule]] = {}
        for fold, training_examples in self._list_training_examples():
            rules: list[Rule] = [*fold.call_rules, *fold.templates]
            candidates = filter(self._is_allowed, rules)
            model = next_action.fit_next_action(training_examples, candidates)
            if model is None:
                # A classifier that one fold cannot support is too marginal for its fitting time.
                if not findings:
                    break
                continue
            for conversation, decision in self._list_examples(fold.held_out):
                events = conversation.get_history(decision)
                rule = model.predict_rule(events)
                if rule is None:
                    continue
                verdict = next_action.predicts_decision(rule, events, decision)
                if verdict is None:
                    continue
                tool = rule.tool if isinstance(rule, CallRule) else None
                if tool not in findings:
                    findings[tool] = _create_classifier_finding(tool)
                usage.setdefault(tool, Counter())[rule] += 1
                self._credit_action(findings[tool], conversation, decision, verdict)
                if isinstance(rule, CallRule) and not verdict:
                    size = self._call_tokens[rule.tool] * len(propose_calls(rule, events))
                    charges = PromptCharges(self._ledger, conversation, self._ledger.removed)
                    position = conversation.decisions.index(decision)
                    charges.charge_tokens(findings[tool], size, position)
        for tool, finding in findings.items():
            finding.sketch = "\n".join(
                sketches.sketch_rules([rule], f"classify(history) == {label!r}")
                for label, rule in _label_rules(tool, _get_most_used(usage[tool]))
            )
        return list(findings.values())

    def _is_allowed(self, rule: Rule) -> bool:
        """Return whether the tool that `rule` calls or answers for, if any, is read-only."""
        tool = rule.tool if isinstance(rule, CallRule) else sketches.get_trigger_tool(rule.after)
        return tool is None or tool in self._read_only_tools

    def _list_training_examples(self) -> list[tuple[_Fold, list[next_action.Example]]]:
        """List the examples of all folds at once, before one fold removes those of another."""
        return [(fold, self._list_examples(fold.training)) for fold in self._folds]

    def _list_examples(self, conversations: list[Conversation]) -> list[next_action.Example]:
        examples = next_action.list_examples(conversations)
        return [
            example
            for example in examples
            if example[1] not in self._ledger.removed and not self._is_write_summary(*example)
        ]

    def _is_write_summary(self, conversation: Conversation, decision: Decision) -> bool:
        """Return whether `decision` reports on a write, in reply to a prompt that code wrote."""
        *earlier, latest = conversation.get_history(decision)
        if latest.kind != "user":
            return False
        calls = takewhile(lambda event: event.kind == "tool", reversed(earlier))
        return any(call.tool not in self._read_only_tools for call in calls)

    def _credit_action(
        self, finding: Finding, conversation: Conversation, decision: Decision, is_correct: bool
    ) -> None:
        finding.count_action(is_correct)
        if is_correct:
            self._ledger.remove_call(finding, conversation, decision)

    def _create_template_finding(self, template: ReplyTemplate) -> Finding:
        tool = sketches.get_trigger_tool(template.after)
        statement = (
            f"{sketches.describe_trigger(template.after)}, the reply is a template that code can "
            "fill in."
        )
        is_advice = not self._is_allowed(template)
        if is_advice:
            statement += f" {tool} is not declared read-only, so check the template yourself."
        return Finding("reply_template", "code", tool, statement, is_advice=is_advice)


def _create_classifier_finding(tool: str | None) -> Finding:
    action = f"a call of {tool} whose arguments code can supply" if tool else "a templated reply"
    statement = (
        f"A classifier of the user's words and the latest result predicts when the next action is "
        f"{action}. Below its threshold, the model decides."
    )
    return Finding("next_action", "code", tool, statement)


def _get_most_used(usage: Counter[Rule]) -> list[Rule]:
    return [rule for rule, _ in usage.most_common(_MAX_SKETCHED_RULES)]


def _label_rules(tool: str | None, rules: list[Rule]) -> list[tuple[str, Rule]]:
    name = tool or "reply"
    if len(rules) == 1:
        return [(name, rules[0])]
    return [(f"{name}_{number}", rule) for number, rule in enumerate(rules, 1)]
