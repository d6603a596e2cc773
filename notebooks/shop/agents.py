"""What the support agents of notebooks 02 and 16 share: tools, grading and the steps in code."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from agentlab import Run, ToolError, ToolResult, Tools, tool
from agentlab.trace import Trace
from shop import messages

Intent = Literal["status", "cancel", "return", "refund", "staff"]
WRITE_TOOLS = {"cancel": "cancel_order", "return": "start_return", "refund": "refund_order"}
ALLOWED_STATUSES = {
    "cancel": ["processing"],
    "return": ["delivered"],
    "refund": ["lost", "returned"],
}


@tool(risk="read")
async def ask_order_number(run: Run) -> int:
    """Ask the customer, when they give neither an order number nor the item."""
    answer = await run.human("What is your order number?", topic="order_id")
    if number := re.search(r"\d+", answer):
        return int(number[0])
    raise ToolError(f"The customer said: {answer}")


def get_tools(run: Run) -> Tools:
    return Tools(run.world.tools(), ask_order_number)


def end_state_is_right(world: Any, expected: dict[str, str]) -> bool:
    return bool(world.changes() == expected)


def has_wrong_write(trace: Trace, expected: dict[str, str] | None) -> bool:
    """Return whether `trace` changed an order in a way that `expected` does not list."""
    writes = [span for span in trace.tool_calls if span.name in WRITE_TOOLS.values()]
    return any(
        span.status == "ok" and (expected or {}).get(str(span.input["order_id"])) != span.output
        for span in writes
    )


class Request(BaseModel):
    """The part of a message that concerns one order."""

    text: str
    order: int | str | None  # its number, or the item
    intent: Intent | None = None
    is_ambiguous: bool = False  # too easy to misread for code to change anything


def split_requests(message: str) -> list[Request]:
    requests: list[Request] = []
    is_ambiguous = messages.is_delicate(message)
    parts = messages.parts(message)
    for part in [part for part in parts if not messages.leaves_alone(part)] or parts:
        text = part
        # In "cancel 1041 and 1042", the second part means nothing without the first.
        if requests and messages.continues_a_list(part):
            text = f"{requests[-1].text} {part}"
        orders: Sequence[int | str | None] = messages.order_numbers(part) or messages.items(part)
        for order in orders or [None]:
            requests.append(Request(text=text, order=order, is_ambiguous=is_ambiguous))
    return requests


async def look_up_order(run: Run, order: int | str | None) -> ToolResult:
    if isinstance(order, str):
        return await get_tools(run).call(run, "find_order", {"item": order})
    return await get_tools(run).call(run, "order_status", {"order_id": order})


async def find_order_id(run: Run, request: Request) -> int:
    """Return the order number from `request`, from its item, or else from the customer."""
    if isinstance(request.order, int):
        return request.order
    if request.order and (found := await look_up_order(run, request.order)).success:
        return int(found.data["order_id"])
    answer = await get_tools(run).call(run, "ask_order_number")
    if not answer.success:
        run.hand_over(answer.error or "")
    return int(answer.data)


async def execute_request(run: Run, request: Request) -> str:
    """Make the tool calls for `request`, whose intent and order number are known."""
    intent = request.intent or ""
    if intent == "status" or messages.is_conditional(request.text):
        # "If it is lost, refund me": look first, and go on only if the shop would agree.
        result = await look_up_order(run, request.order)
        if not result.success or result.data["status"] not in ALLOWED_STATUSES.get(intent, ()):
            return result.text()
    if request.is_ambiguous:
        run.hand_over("A colleague should check what is wanted.")
    result = await get_tools(run).call(run, WRITE_TOOLS[intent], {"order_id": request.order})
    if result.error and "Hand over" in result.error:
        run.hand_over(result.error)
    return result.text()
