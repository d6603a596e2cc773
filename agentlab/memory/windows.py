"""Selection of the most recent messages that fit a turn limit and a token limit."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

from agentlab.models.usage import count_tokens
from agentlab.plain import to_text
from agentlab.trace import Message

_MESSAGE_OVERHEAD_TOKENS = 5  # tokens that a chat template adds to each message


def window(
    messages: Sequence[Message], *, turns: int | None = None, tokens: int | None = None
) -> list[Message]:
    """Return the system messages and the latest turns of `messages`, within `turns` and `tokens`.

    A turn is a user message and the responses to it. The last turn's user message and last step
    are always kept. A tool call is never separated from its result.
    """
    validate_limits(turns, tokens)
    get_token_count = cache(lambda index: count_message_tokens(messages[index]))
    return [
        messages[index] for index in select_window_indices(messages, get_token_count, turns, tokens)
    ]


def select_window_indices(
    messages: Sequence[Message],
    get_token_count: Callable[[int], int],
    turns: int | None,
    tokens: int | None,
) -> list[int]:
    """Return the indices of the `messages` that `window` keeps for `turns` and `tokens`.

    `get_token_count` returns the token count of the message at an index.
    """

    def sum_tokens(indices: Iterable[int]) -> int:
        return sum(map(get_token_count, indices)) if tokens else 0

    kept_indices = [index for index, message in enumerate(messages) if is_system(message)]
    remaining_tokens = (tokens or 0) - sum_tokens(kept_indices)
    for turn_count, steps in enumerate(reversed(_group_turns(messages))):
        turn = [index for step in steps for index in step]
        remaining_tokens -= sum_tokens(turn)
        if turn_count == turns or (turn_count and remaining_tokens < 0):
            break
        dropped_count = 0
        while remaining_tokens < 0 and dropped_count < len(steps) - 2:  # drop the oldest steps
            dropped_count += 1
            remaining_tokens += sum_tokens(steps[dropped_count])
        if dropped_count:
            return sorted(
                kept_indices
                + steps[0]
                + [index for step in steps[dropped_count + 1 :] for index in step]
            )
        kept_indices += turn
    return sorted(kept_indices)


def validate_limits(turns: int | None, tokens: int | None) -> None:
    """Raise ValueError unless `turns` and `tokens` are each None or a positive integer."""
    for name, limit in (("turns", turns), ("tokens", tokens)):
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise ValueError(f"{name} must be a whole number above zero, not {limit!r}.")


def is_system(message: Message) -> bool:
    """Return whether `message` has the system or developer role."""
    return message["role"] in ("system", "developer")


def _group_turns(messages: Sequence[Message]) -> list[list[list[int]]]:
    """Group the indices of `messages` into turns of steps. A step is kept or dropped whole."""
    turns: list[list[list[int]]] = []
    pending_call_ids: set[str] = set()
    result_index_by_id = {
        message.get("tool_call_id"): index for index, message in enumerate(messages)
    }
    for index, message in enumerate(messages):
        if is_system(message):
            continue
        # A user message can occur between a tool call and its result.
        is_result_pending = pending_call_ids and any(
            result_index_by_id.get(call_id, -1) >= index for call_id in pending_call_ids
        )
        if turns and (is_result_pending or message["role"] in ("tool", "function")):
            turns[-1][-1].append(index)
        elif turns and message["role"] != "user":
            turns[-1].append([index])
        else:
            turns.append([[index]])
        pending_call_ids = (
            pending_call_ids - {message.get("tool_call_id")} if is_result_pending else set()
        )
        if calls := message.get("tool_calls"):
            pending_call_ids |= {call.get("id") for call in calls} - {None}
    return turns


def has_interrupted_tool_call(messages: Sequence[Message]) -> bool:
    """Return whether `messages` has a user message after a tool call that has no result yet."""
    answered_ids = set()
    has_user_message = False
    for message in reversed(messages):
        if message["role"] == "assistant":
            calls = message.get("tool_calls") or ()
            return has_user_message and any(call.get("id") not in answered_ids for call in calls)
        answered_ids.add(message.get("tool_call_id"))
        has_user_message |= message["role"] == "user"
    return False


def count_message_tokens(message: Message) -> int:
    """Estimate the tokens of `message`, including the chat template's overhead."""
    return _MESSAGE_OVERHEAD_TOKENS + count_tokens(format_message_content(message))


def format_message_content(message: Message) -> str:
    """Return the text parts and tool calls of `message` as one string."""
    content = message.get("content") or ""
    parts = [part.get("text", "") for part in content] if isinstance(content, list) else [content]
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return " ".join(to_text(part) for part in (*parts, *calls) if part)
