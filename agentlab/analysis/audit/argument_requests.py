"""Findings for a first reply that only asks the user for the argument of a look-up."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from agentlab.analysis.audit.ledger import Finding, Ledger, PromptCharges
from agentlab.analysis.audit.sketches import format_literal
from agentlab.analysis.patterns.conversations import Conversation
from agentlab.analysis.patterns.next_action import is_precise
from agentlab.loops.rules import CallRule, Match, find_matches

_MIN_PRECISION = 0.8  # A needless question costs the user a turn, and changes nothing.
_MAX_QUESTION_CHARACTERS = 400
_MAX_INTRODUCTION_CHARACTERS = 150  # A reply that says more before it asks is also an answer.
_EXTRA_TURN_TOKENS = 40
_NAME_WORD = re.compile(r"[A-Z]?[a-z]{3,}")


@dataclass(frozen=True)
class Parameter:
    """The parameter `name` of the look-up `tool`, whose value `source` finds in a message."""

    tool: str
    name: str
    source: Match

    def is_named_in(self, text: str) -> bool:
        """Return whether `text` has a word of the parameter's name."""
        words = _NAME_WORD.findall(self.name) or [self.name]
        return any(word.lower() in text.lower() for word in words)


@dataclass(frozen=True)
class ArgumentRequest:
    """If the first message lacks `required`, asks for it and for the missing ones of `others`."""

    required: Parameter
    others: tuple[Parameter, ...]

    def matches_model(self, conversation: Conversation) -> bool | None:
        """Return whether the first reply is short and names `required`. None if it is not asked."""
        decision = conversation.decisions[0]
        first_event = conversation.events[0] if decision.index == 1 else None
        if not first_event or first_event.kind != "user":
            return None
        if find_matches(self.required.source, first_event.text):
            return None
        question = decision.reply.text if decision.reply else ""
        return len(question) <= _MAX_QUESTION_CHARACTERS and self.required.is_named_in(question)

    def is_answered(self, conversation: Conversation) -> bool:
        """Return whether the first reply asks at once, and the user gives a missing value."""
        if len(conversation.events) < 3 or conversation.events[2].kind != "user":
            return False
        message, question, answer = (event.text for event in conversation.events[:3])
        if not self.required.is_named_in(question[:_MAX_INTRODUCTION_CHARACTERS]):
            return False
        sources = [parameter.source for parameter in (self.required, *self.others)]
        return any(
            find_matches(item, answer) and not find_matches(item, message) for item in sources
        )


def select_request(
    rules: Iterable[CallRule], training: Sequence[Conversation]
) -> ArgumentRequest | None:
    """Return the request for the arguments of `rules` that `training` supports best, if any."""
    parameters = {
        (rule.tool, name): Parameter(rule.tool, name, source)
        for rule in rules
        for name, source in rule.arguments
        if isinstance(source, Match) and not source.tool
    }.values()
    supports = {}
    for parameter in parameters:
        request = ArgumentRequest(parameter, tuple(p for p in parameters if p != parameter))
        verdicts = {item: request.matches_model(item) for item in training}
        outcomes = [(item.case, ok) for item, ok in verdicts.items() if ok is not None]
        support = sum(request.is_answered(item) for item, ok in verdicts.items() if ok)
        if is_precise(outcomes, _MIN_PRECISION) and support >= len(outcomes) / 2:
            supports[request] = support
    return max(supports, key=supports.__getitem__, default=None)


def find_argument_requests(
    folds: Iterable[tuple[ArgumentRequest | None, list[Conversation]]],
    read_only_tools: Collection[str],
    ledger: Ledger,
) -> list[Finding]:
    """Return a finding for each required argument, from the requests and cases of `folds`.

    The first call is saved only if the user answers, and the model next replies without calling a
    tool outside `read_only_tools`. Whatever else it asked can then be asked in that next reply.
    """
    findings: dict[tuple[str, str], Finding] = {}
    for request, conversations in folds:
        if request is None:
            continue
        key = (request.required.tool, request.required.name)
        finding = findings.setdefault(key, _create_finding(request))
        for conversation in conversations:
            is_correct = request.matches_model(conversation)
            if is_correct is None:
                continue
            finding.count_action(is_correct)
            ends = (event for event in conversation.events[3:] if event.tool not in read_only_tools)
            is_replied = next((event.kind == "reply" for event in ends), False)
            if is_correct and is_replied and request.is_answered(conversation):
                ledger.remove_call(finding, conversation, conversation.decisions[0])
            else:
                charges = PromptCharges(ledger, conversation, ledger.removed)
                charges.charge_tokens(finding, _EXTRA_TURN_TOKENS, 0)
    return list(findings.values())


def _create_finding(request: ArgumentRequest) -> Finding:
    required = request.required
    statement = (
        f"When the first message has no {required.name} for {required.tool}, the model's first "
        "reply is a short request for it. Code can ask for the missing arguments in fixed words. "
        "A call counts only if the user then gave one."
    )
    patterns = ", ".join(
        f"{format_literal(item.name)}: {format_literal(item.source.pattern)}"
        for item in (required, *request.others)
    )
    sketch = (
        f"patterns = {{{patterns}}}\n"
        "missing = [name for name in patterns if not re.search(patterns[name], message)]\n"
        f"if is_first_message and {format_literal(required.name)} in missing:\n"
        "    reply('Please give your ' + ' and '.join(missing) + '.')"
    )
    return Finding("argument_request", "code", required.tool, statement, sketch)
