"""The states and steps of the support agents in which code decides."""

from typing import Any, Literal

from pydantic import BaseModel

from agentlab import Run
from agentlab.flows import Flow, Rule
from shop import messages
from shop.agents import (
    WRITE_TOOLS,
    Request,
    execute_request,
    find_order_id,
    look_up_order,
    split_requests,
)
from shop.examples import EXAMPLES, Step


class Unread(Request): ...


class Understood(Request): ...


class Ready(Request): ...


class Reply(BaseModel):
    text: str


# Label: (intent, the description that the model reads)
LABELS = {
    "track": ("status", "only wants news of an order"),
    "cancel": ("cancel", "no longer wants an order that has not come"),
    "send back": ("return", "does not want to keep what came"),
    "refund": ("refund", "wants their money"),
    "other": ("staff", "addresses, invoices, accounts, advice, a person"),
}
# The one change that makes sense for an order in each status. For any other, it is a refund.
LABEL_BY_STATUS = {
    "processing": "cancel",
    "shipped": "cancel",
    "cancelled": "cancel",
    "delivered": "send back",
}
LABEL_BY_TOOL = {
    "order_status": "track",
    "find_order": "track",
    "cancel_order": "cancel",
    "start_return": "send back",
    "refund_order": "refund",
    "hand_over": "other",
}


def get_label(steps: list[Step]) -> str:
    """Return the label of an example's first write, or else of its last step."""
    writes = [name for name, _, _ in steps if name in WRITE_TOOLS.values()]
    return LABEL_BY_TOOL[writes[0] if writes else steps[-1][0]]


LABELLED_EXAMPLES = [
    (text, get_label(steps)) for text, steps, _ in EXAMPLES if len(split_requests(text)) == 1
]


async def ask_model(run: Run, request: Unread) -> Understood:
    labels = list(LABELS)
    if request.order and (found := await look_up_order(run, request.order)).success:
        labels = ["track", LABEL_BY_STATUS.get(found.data["status"], "refund"), "other"]
    meanings = " ".join(f"{label}: {LABELS[label][1]}." for label in labels)
    choices: Any = Literal[*labels]
    label = await run.ask(
        request.text,
        choices,
        system=f"Label the customer's message. {meanings}",
        examples=[example for example in LABELLED_EXAMPLES if example[1] in labels],
    )
    return Understood.model_validate(dict(request) | {"intent": LABELS[label][0]})


def has_one_cue(request: Request) -> bool:
    return len(messages.cues(request.text)) == 1


def read_cue(request: Unread) -> Understood:
    return Understood.model_validate(dict(request) | {"intent": messages.cues(request.text)[0]})


def is_for_staff(request: Request) -> bool:
    return request.intent == "staff"


def hand_over(run: Run, request: Understood) -> Reply:
    run.hand_over("This is for a colleague.")


async def identify_order(run: Run, request: Understood) -> Ready:
    return Ready.model_validate(dict(request) | {"order": await find_order_id(run, request)})


async def call_tools(run: Run, request: Ready) -> Reply:
    return Reply(text=await execute_request(run, request))


STEPS: list[Any] = [ask_model, Rule(is_for_staff, hand_over), identify_order, call_tools]
CUE_STEP = Rule(has_one_cue, read_cue)


async def run_requests(flow: Flow, run: Run, message: str) -> list[str]:
    """Run `flow` on each request in `message`, and return the replies."""
    return [(await flow(run, Unread(**dict(part)))).text for part in split_requests(message)]
