"""Whether a step that a rule proposes agrees with the step that the model took."""

import json
import re
from collections.abc import Iterable
from itertools import takewhile

from agentlab.analysis.distill.episodes import Step
from agentlab.analysis.patterns.candidates import iter_leaves
from agentlab.loops.rule_policy import HAND_OVER_TOOL
from agentlab.loops.step_policy import Proposal
from agentlab.plain import to_text

_MAX_NEW_WORDS = 1
_NEGATIVE_SUFFIX = re.compile(r"n['’]t\b|(?<=can)not\b", re.IGNORECASE)
_POLARITY_WORDS = frozenset({"yes", "no", "not", "never", "neither", "nor", "unabl", "fail"})


def agrees_with_step(proposal: Proposal, step: Step, is_read: bool, exact_replies: bool) -> bool:
    """Return whether `proposal` agrees with the model's action in `step`.

    With `is_read`, a call may be any of the model's consecutive calls of that tool. With
    `exact_replies`, a paraphrase does not agree.
    """
    if proposal.tool is None:
        return reply_agrees(proposal.answer, step, exact_replies)
    calls = list(takewhile(lambda call: call.tool == proposal.tool, step.calls))
    if proposal.tool == HAND_OVER_TOOL:  # Its argument is free text.
        return bool(calls)
    return any(call.arguments == proposal.arguments for call in (calls if is_read else calls[:1]))


def reply_agrees(answer: str, step: Step, exact_replies: bool) -> bool:
    """Return whether `answer` is the reply of `step` or, unless `exact_replies`, a paraphrase.

    The reply must have the content words of `answer` in the same order. It may add no negation and
    no part of a result, and only one word that neither the user's message nor a call has.
    """
    reply = step.reply
    if reply is None or answer == reply:
        return reply is not None
    if reply.lstrip().startswith(("{", "[")):
        return _has_same_json(answer, reply)
    expected = "" if step.expected is None else to_text(step.expected).casefold()
    if exact_replies or (expected in reply.casefold() and expected not in answer.casefold()):
        return False
    if len({event.tool for event in step.history}) < len(step.history):
        return False  # A template quotes only the latest call of a tool, and would omit the others.
    answer_words = _list_content_words(answer)
    reply_words = _list_content_words(reply)
    remaining = iter(reply_words)
    if not answer_words or not all(word in remaining for word in answer_words):
        return False
    extra_words = set(reply_words) - set(answer_words)
    calls = step.history[1:]
    argument_words = _collect_words(to_text(list(call.arguments.values())) for call in calls)
    result_words = _collect_words(value for call in calls for _, value in iter_leaves(call.data))
    if extra_words & (_POLARITY_WORDS | (result_words - argument_words)):
        return False
    context_words = _collect_words([step.history[0].text, *(call.tool for call in calls)])
    new_words = extra_words - context_words - argument_words
    return len(new_words) <= _MAX_NEW_WORDS and all(map(str.isalpha, new_words))


def _collect_words(values: Iterable[object]) -> set[str]:
    return {word for value in values for word in _list_content_words(str(value))}


def _has_same_json(first: str, second: str) -> bool:
    try:
        return bool(json.loads(first) == json.loads(second))
    except ValueError:
        return False


def _list_content_words(text: str) -> list[str]:
    from agentlab.memory.text import split_words, stem_content_words  # It loads numpy.

    return stem_content_words(split_words(_NEGATIVE_SUFFIX.sub(" not", text)))
