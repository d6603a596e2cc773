"""The questions, and the code that computes their answers from the tables.

Run `python -m back_office.questions` in `notebooks/` to write the case files.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from back_office.records import CUSTOMERS, ORDERS, PRODUCTS, SHIPMENTS, SUPPLIERS

CASE_DIRECTORY = Path(__file__).parents[2] / "data/cases/open_ended"


def get_depot_or_stock(order_id: int) -> str | int:
    """Return the depot of `order_id` if it has shipped, or else its product's stock."""
    order = ORDERS[order_id]
    if order.shipment:
        return SHIPMENTS[order.shipment].depot
    return PRODUCTS[order.product].stock


def get_phone_by_stock(order_id: int) -> str:
    """Return the customer's phone if the stock covers `order_id`, or else the supplier's."""
    order = ORDERS[order_id]
    product = PRODUCTS[order.product]
    if product.stock >= order.quantity:
        return CUSTOMERS[order.customer].phone
    return SUPPLIERS[product.supplier].phone


ANSWER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    # In the dev set and the test set.
    "customer_phone": lambda key: CUSTOMERS[ORDERS[key].customer].phone,
    "last_product": lambda key: ORDERS[CUSTOMERS[key].last_order].product,
    "lead_time": lambda key: SUPPLIERS[PRODUCTS[key].supplier].lead_days,
    "order_total": lambda key: ORDERS[key].quantity * PRODUCTS[ORDERS[key].product].price,
    "depot_or_stock": get_depot_or_stock,
    # Once each, in the dev set only.
    "customer_city": lambda key: CUSTOMERS[ORDERS[key].customer].city,
    "supplier_phone": lambda key: SUPPLIERS[PRODUCTS[key].supplier].phone,
    "substitute_stock": lambda key: PRODUCTS[PRODUCTS[key].substitute].stock,
    "shipment_customer": lambda key: ORDERS[SHIPMENTS[key].order].customer,
    # In the test set only.
    "supplier_city": lambda key: SUPPLIERS[PRODUCTS[key].supplier].city,
    "shipment_weight": lambda key: SHIPMENTS[str(ORDERS[key].shipment)].kg,
    "unit_price": lambda key: PRODUCTS[ORDERS[key].product].price,
    "last_quantity": lambda key: ORDERS[CUSTOMERS[key].last_order].quantity,
    "substitute_price": lambda key: PRODUCTS[PRODUCTS[key].substitute].price,
    "stock_value": lambda key: PRODUCTS[key].stock * PRODUCTS[key].price,
    "shipment_city": lambda key: CUSTOMERS[ORDERS[SHIPMENTS[key].order].customer].city,
    "order_lead_time": lambda key: SUPPLIERS[PRODUCTS[ORDERS[key].product].supplier].lead_days,
    "price_difference": lambda first, second: PRODUCTS[first].price - PRODUCTS[second].price,
    "phone_by_stock": get_phone_by_stock,
}

# Each row is a kind, a question template, and the arguments of both the template and the answer.
Question = tuple[str, str, *tuple[int | str, ...]]
DEV_QUESTIONS: list[Question] = [
    ("customer_phone", "What is the phone number of the customer on order {}?", 305),
    ("last_product", "What did customer {} order most recently?", "Oak"),
    ("lead_time", "How many days does the supplier of the {} take to deliver?", "kettle"),
    ("order_total", "What is the total value of order {}?", 318),
    ("depot_or_stock", "If order {} has shipped, from which depot? If not, what is in stock?", 362),
    ("substitute_stock", "How many of the {}'s substitute are in stock?", "tent"),
    ("customer_phone", "I need to ring whoever placed order {}. Number?", 340),
    ("last_product", "Which product was in {}'s last order?", "Hazel"),
    ("lead_time", "lead time to restock the {}?", "watch"),
    ("order_total", "How much should we invoice for order {}?", 346),
    ("depot_or_stock", "Order {}: depot if it has shipped, otherwise the product's stock.", 329),
    ("customer_city", "Which city is the customer of order {} in?", 351),
    ("order_total", "what does order {} come to altogether", 301),
    ("depot_or_stock", "Give the stock for order {} if unshipped, or else its depot.", 391),
    ("supplier_phone", "What number do I call to reorder the {} from its supplier?", "mug"),
    ("shipment_customer", "Which customer is shipment {} for?", "S64"),
]
TEST_QUESTIONS: list[Question] = [
    ("customer_phone", "Give me a phone number for the buyer of order {}.", 312),
    ("customer_phone", "Order {} has a problem. What number can I call the customer on?", 333),
    ("customer_phone", "customer phone for order {} please", 346),
    ("customer_phone", "How do I reach the customer behind order {} by telephone?", 396),
    ("last_product", "What was the last thing that customer {} bought?", "Cedar"),
    ("last_product", "Name the product in the latest order from {}.", "Pine"),
    ("last_product", "{} wants the same product as last time. Which is it?", "Birch"),
    ("last_product", "most recent item ordered by customer {}?", "Elm"),
    ("lead_time", "If we reorder the {} today, how many days until it arrives?", "blender"),
    ("lead_time", "What is the supplier's lead time for the {}?", "monitor"),
    ("lead_time", "How long does it take to get more of the {} in, in days?", "tent"),
    ("lead_time", "We are low on the {}. How many days does its supplier need?", "camera"),
    ("order_total", "How much is order {} worth in total?", 324),
    ("order_total", "Work out the bill for order {}.", 357),
    ("order_total", "What does the customer owe us for order {}?", 305),
    ("order_total", "total amount of order {}?", 379),
    ("depot_or_stock", "Which depot sent order {}? If it has not shipped, give the stock.", 340),
    ("depot_or_stock", "For order {}, I need the depot if shipped, or else units in stock.", 374),
    ("depot_or_stock", "Has order {} left? If so name the depot, if not give our stock.", 357),
    ("depot_or_stock", "If order {} is still unshipped, how much stock? Otherwise, depot?", 312),
    ("supplier_city", "In which city is the supplier of the {}?", "backpack"),
    ("supplier_city", "Where is the firm that sells us the {} based?", "keyboard"),
    ("shipment_weight", "How many kg does the shipment of order {} weigh?", 318),
    ("shipment_weight", "How heavy was the parcel for order {}?", 324),
    ("unit_price", "What is the unit price of the product in order {}?", 333),
    ("unit_price", "How much does a single item of order {} cost?", 329),
    ("last_quantity", "How many units were in customer {}'s last order?", "Alder"),
    ("last_quantity", "What quantity did {} order most recently?", "Hazel"),
    ("substitute_price", "What is the price of the substitute for the {}?", "kettle"),
    ("substitute_price", "How much does the alternative to the {} cost?", "jacket"),
    ("stock_value", "What is our whole stock of the {} worth?", "tent"),
    ("stock_value", "If we sold every {} in stock, how much would we take?", "mug"),
    ("shipment_city", "Which city is the customer of shipment {} in?", "S83"),
    ("shipment_city", "Shipment {} goes to its customer's city. Which is that?", "S49"),
    ("order_lead_time", "What is the supplier's lead time for the product in order {}?", 368),
    ("order_lead_time", "How many days would it take to restock the item in order {}?", 362),
    ("price_difference", "How much more does the {} cost than the {}?", "monitor", "keyboard"),
    ("price_difference", "What do I save if, instead of a {}, I buy a {}?", "watch", "backpack"),
    (
        "phone_by_stock",
        "If our stock covers order {}, give the customer's phone. If not, the supplier's.",
        385,
    ),
    (
        "phone_by_stock",
        "Order {}: supplier's phone if we have too few in stock, otherwise the customer's.",
        374,
    ),
]


def build_cases(split: str) -> list[dict[str, Any]]:
    """Return the cases of `split`, "dev" or "test", each tagged with its stratum and its kind."""
    dev_kinds = {kind for kind, *_ in DEV_QUESTIONS}
    test_kinds = {kind for kind, *_ in TEST_QUESTIONS}
    questions = {"dev": DEV_QUESTIONS, "test": TEST_QUESTIONS}[split]
    return [
        {
            "id": f"{split}-{number:02}",
            "input": template.format(*arguments),
            "expected": ANSWER_FUNCTIONS[kind](*arguments),
            "tags": ["anticipated" if kind in dev_kinds & test_kinds else "unanticipated", kind],
        }
        for number, (kind, template, *arguments) in enumerate(questions, 1)
    ]


def write_case_files() -> None:
    """Write `dev.jsonl` and `test.jsonl` to `CASE_DIRECTORY`."""
    for split in ("dev", "test"):
        lines = [json.dumps(case) + "\n" for case in build_cases(split)]
        (CASE_DIRECTORY / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    write_case_files()
