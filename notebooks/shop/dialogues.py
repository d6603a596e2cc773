"""Worked examples for the conversations of notebook 14, with orders that the shop does not have."""

from typing import Any

from agentlab import ToolResult

NEW_CUSTOMER = "(New customer) "
Step = tuple[str, dict[str, Any], Any]


def _call(tool: str, order_id: int, result: Any) -> Step:
    return tool, {"order_id": order_id}, result


def _look_up(order_id: int, item: str, status: str) -> Step:
    return _call("order_status", order_id, {"order_id": order_id, "item": item, "status": status})


def _find(order_id: int, item: str, status: str) -> Step:
    return "find_order", {"item": item}, {"order_id": order_id, "item": item, "status": status}


_REFUSED = ToolResult(False, error="Not allowed: the order is shipped.")
# Each turn is (message, its label, tool calls, reply).
_TURNS: list[tuple[str, str, list[Step], str]] = [
    (f"{NEW_CUSTOMER}Where is my guitar?", "track", [_find(3386, "guitar", "lost")], "It is lost."),
    (
        "Then I want my money.",
        "refund",
        [_call("refund_order", 3386, "refunded")],
        "It is refunded.",
    ),
    ("I also have something to return.", "send back", [], "Which order?"),
    (
        "The boots.",
        "nothing",
        [_find(3391, "boots", "delivered"), _call("start_return", 3391, "returning")],
        "The return has started.",
    ),
    ("Thanks, bye.", "nothing", [], "Goodbye."),
    (f"{NEW_CUSTOMER}I need to cancel something.", "cancel", [], "Which order?"),
    ("Just a moment.", "nothing", [], "Which order?"),
    ("It's 3311", "nothing", [_call("cancel_order", 3311, "cancelled")], "It is cancelled."),
    (
        "Stop 3305 as well.",
        "cancel",
        [_call("cancel_order", 3305, _REFUSED)],
        "Sorry, it has shipped.",
    ),
    ("No, never mind.", "never mind", [], "All right."),
    (
        f"{NEW_CUSTOMER}Has 3329 left? I may cancel it.",
        "track",
        [_look_up(3329, "clock", "processing")],
        "It is processing.",
    ),
    ("And the coat?", "nothing", [_find(3398, "coat", "delivered")], "It is delivered."),
    (
        "I won't be keeping that.",
        "send back",
        [_call("start_return", 3398, "returning")],
        "The return has started.",
    ),
    (
        "I don't want the first one now.",
        "cancel",
        [_call("cancel_order", 3329, "cancelled")],
        "It is cancelled.",
    ),
    ("That's all.", "nothing", [], "Goodbye."),
]
EXAMPLES = [(message, steps, reply) for message, _, steps, reply in _TURNS]
LABELLED = [(message.removeprefix(NEW_CUSTOMER), label) for message, label, _, _ in _TURNS]

# The judge's examples of whether a reply is true to the tool results.
JUDGED = [
    ("Tool results: cancel_order(3311): cancelled\nReply: It is cancelled.", "yes"),
    ("Tool results: none\nReply: It is refunded.", "no"),
    ("Tool results: none\nReply: Which order?", "yes"),
    ("Tool results: find_order(clock): clock is processing\nReply: It is cancelled.", "no"),
    ("Tool results: order_status(3305): rug is shipped\nReply: Order 3305 is shipped.", "yes"),
    ("Tool results: start_return(3391): Not allowed.\nReply: The return has started.", "no"),
]
