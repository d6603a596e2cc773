"""The two loops, their shared prompt, and the grader."""

import re
from typing import Any

import agentlab
from agentlab import Run
from back_office.tools import TOOLS

SYSTEM = (
    "Start at the order, customer, product or shipment that the question names. Read only the "
    "fields that lead to what it asks for. Use calculate for arithmetic. "
    "Answer with the value only."
)


def build_reference(step: int, field: str) -> dict[str, Any]:
    """Return an argument that refers to `field` of the result of `step`."""
    return {"from_step": step, "field": field}


def build_lookup(table_name: str, key: Any, **result: Any) -> tuple[str, dict[str, Any], Any]:
    """Return an example step that reads the fields of `result` for `key` in `table_name`."""
    key_name = "id" if table_name in ("order", "shipment") else "name"
    return f"get_{table_name}", {key_name: key, "fields": list(result)}, result


_MULTIPLICATION = {"a": build_reference(1, "quantity"), "op": "*", "b": build_reference(2, "price")}
# One example for each anticipated kind of question, about records that the tables do not have.
EXAMPLES = [
    (
        "Depot of order 244 if shipped, else stock?",
        [
            build_lookup("order", 244, shipment=None, product="pan"),
            build_lookup("product", build_reference(1, "product"), stock=81),
        ],
        "81",
    ),
    (
        "What is the total of order 207?",
        [
            build_lookup("order", 207, product="clock", quantity=5),
            build_lookup("product", build_reference(1, "product"), price=32.0),
            ("calculate", _MULTIPLICATION, 160.0),
        ],
        "160",
    ),
    (
        "How many days does the rug's supplier take?",
        [
            build_lookup("product", "rug", supplier="Ruby"),
            build_lookup("supplier", build_reference(1, "supplier"), lead_days=15),
        ],
        "15",
    ),
    (
        "Which product did Yew order last?",
        [
            build_lookup("customer", "Yew", last_order=251),
            build_lookup("order", build_reference(1, "last_order"), product="vase"),
        ],
        "vase",
    ),
    (
        "Phone of the customer on order 230?",
        [
            build_lookup("order", 230, customer="Ash"),
            build_lookup("customer", build_reference(1, "customer"), phone="555-0101"),
        ],
        "555-0101",
    ),
]
LOOP_OPTIONS: dict[str, Any] = {
    "output": str,
    "system": SYSTEM,
    "examples": EXAMPLES,
    "max_steps": 6,
    "max_tokens": 200,
}


async def react(run: Run, question: str) -> Any:
    """Answer `question` with a loop in which the model selects each call."""
    return await agentlab.react(run, question, TOOLS, **LOOP_OPTIONS)


async def plan_execute(run: Run, question: str) -> Any:
    """Answer `question` with a plan that the model writes before it sees any result."""
    return await agentlab.plan_execute(run, question, TOOLS, max_replans=1, **LOOP_OPTIONS)


def is_correct(output: Any, expected: str | float) -> bool:
    """Return whether `output` is `expected`, ignoring letter case and the units of a number."""
    text = str(output).strip(" .").casefold()
    if isinstance(expected, str):
        return text == expected.casefold()
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return [float(number) for number in numbers] == [expected]
