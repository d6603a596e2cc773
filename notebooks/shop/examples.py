"""The prompts of the support agents. The examples use orders that the shop does not have."""

from typing import Any

from agentlab import ToolResult

Step = tuple[str, dict[str, Any], Any]

# The system prompt that was tuned for the 1.7B model.
SHORT_SYSTEM = (
    "You are a shop's support agent. Do what the customer asks with the tools, and nothing more. "
    "If the message has no order number, use find_order with the item, or ask_order_number. When "
    "every request is done, answer in one short sentence."
)
SYSTEM = (
    "You are a shop's support agent. Do what the customer asks with the tools, and nothing more. "
    "A number such as 3305 or #3305 is an order number: use it directly. With no number, use "
    "find_order if an item is named, or else ask_order_number. To stop an order, use cancel_order. "
    "To send something back, use start_return. To give money back, use refund_order. For a "
    "question about an order, only look it up. For a request with a condition, look the order up "
    "first. Hand over when a tool tells you to. When every request is done, answer in one short "
    "sentence."
)
OUT_OF_SCOPE = "asking for a person, addresses, invoices, accounts, advice, anything else."

# References to the result of an example's first step.
FOUND_ID = {"from_step": 1, "field": "order_id"}
ASKED_ID = {"from_step": 1, "field": ""}
ASK_STEP: Step = ("ask_order_number", {}, 3398)
HAND_OVER_REPLY = "A colleague will help you."


def call_tool(name: str, order_id: int | dict[str, Any], result: Any) -> Step:
    return name, {"order_id": order_id}, result


def make_order(order_id: int, item: str, status: str) -> dict[str, Any]:
    return {"order_id": order_id, "item": item, "status": status}


def find_order(order_id: int, item: str, status: str) -> Step:
    return "find_order", {"item": item}, make_order(order_id, item, status)


def make_error(message: str) -> ToolResult:
    return ToolResult(False, error=message)


def hand_over(reason: str) -> Step:
    return "hand_over", {"reason": reason}, None


EXAMPLES: list[tuple[str, list[Step], str]] = [
    (
        "Where has order 3305 got to?",
        [call_tool("order_status", 3305, make_order(3305, "rug", "shipped"))],
        "It has shipped.",
    ),
    ("Can you change the address on order 3340?", [hand_over("address")], HAND_OVER_REPLY),
    (
        "I don't want the toaster any more, please stop it going out.",
        [
            find_order(3377, "toaster", "processing"),
            call_tool("cancel_order", FOUND_ID, "cancelled"),
        ],
        "It is cancelled.",
    ),
    (
        "What you sent me doesn't fit. I'd like to send it back.",
        [ASK_STEP, call_tool("start_return", ASKED_ID, "returning")],
        "Your return has started.",
    ),
    (
        "Order 3420 was lost, I want my 500 back.",
        [
            call_tool(
                "refund_order", 3420, make_error("Only staff can refund over 200. Hand over.")
            ),
            hand_over("refund"),
        ],
        HAND_OVER_REPLY,
    ),
    (
        "Call off #3311, and pay me back for #3364, which never came.",
        [call_tool("cancel_order", 3311, "cancelled"), call_tool("refund_order", 3364, "refunded")],
        "One is cancelled and the other refunded.",
    ),
    (
        "has the rug left the warehouse yet",
        [find_order(3305, "rug", "shipped")],
        "Yes, it has shipped.",
    ),
    (
        "wheres my delivery?",
        [ASK_STEP, call_tool("order_status", ASKED_ID, make_order(3398, "coat", "shipped"))],
        "It has shipped.",
    ),
    ("Which pillow would you recommend?", [hand_over("advice")], HAND_OVER_REPLY),
    (
        "order 3352 is the wrong colour, want to send it back",
        [call_tool("start_return", 3352, make_error("Not allowed: it was a final sale."))],
        "Sorry, a final sale cannot be returned.",
    ),
    (
        "My guitar never arrived. Can I have my money back?",
        [find_order(3386, "guitar", "lost"), call_tool("refund_order", FOUND_ID, "refunded")],
        "It is refunded.",
    ),
    (
        "Don't stop 3329, just tell me how it's doing.",
        [call_tool("order_status", 3329, make_order(3329, "clock", "processing"))],
        "It is being processed.",
    ),
    ("I'm locked out of my account, please help", [hand_over("account")], HAND_OVER_REPLY),
    (
        "Two things: send back #3352, and tell me where 3305 is.",
        [
            call_tool("start_return", 3352, "returning"),
            call_tool("order_status", 3305, make_order(3305, "rug", "shipped")),
        ],
        "The return has started, and the other has shipped.",
    ),
    ("Please send me a receipt for order 3340.", [hand_over("receipt")], HAND_OVER_REPLY),
    (
        "I no longer need the boots I ordered.",
        [find_order(3391, "boots", "processing"), call_tool("cancel_order", FOUND_ID, "cancelled")],
        "They are cancelled.",
    ),
]
NO_MATCH = make_error("No single order matches. Ask for the order number.")
# Added for the 3B model, which called find_order with no item and did not go on to ask.
EXTRA_EXAMPLES: list[tuple[str, list[Step], str]] = [
    (
        "Hi! Could you tell me what the status of order 3471 is?",
        [call_tool("order_status", 3471, make_error("This customer has no such order."))],
        "Sorry, there is no such order.",
    ),
    (
        "I bought something yesterday by mistake, can you stop it?",
        [ASK_STEP, call_tool("cancel_order", ASKED_ID, "cancelled")],
        "It is cancelled.",
    ),
    (
        "any update on #3364? been waiting ages",
        [call_tool("order_status", 3364, make_order(3364, "vase", "lost"))],
        "Sorry, it is lost.",
    ),
    (
        "Has my gadget been posted?",
        [
            ("find_order", {"item": "gadget"}, NO_MATCH),
            ASK_STEP,
            call_tool("order_status", 3398, make_order(3398, "radio", "shipped")),
        ],
        "Yes, it has shipped.",
    ),
    (
        "could you refund order 3415",
        [call_tool("refund_order", 3415, make_error("Not allowed: the order is cancelled."))],
        "Sorry, that order is cancelled and cannot be refunded.",
    ),
    (
        "See if order 3329 is still being processed, and if so call it off.",
        [
            call_tool("order_status", 3329, make_order(3329, "clock", "processing")),
            call_tool("cancel_order", 3329, "cancelled"),
        ],
        "It is cancelled.",
    ),
]
