import sqlite3
from collections import Counter

import pytest
from back_office import questions, records
from back_office.agents import EXAMPLES, is_correct
from back_office.mixture import describe_shares, reweight_strata
from back_office.tools import TOOLS

from agentlab import Case, Model, compare, load_cases

# A second implementation of the answers, over one row for each order.
JOINED_TABLES = """
    FROM orders o JOIN customers c ON c.key = o.customer JOIN products p ON p.key = o.product
    JOIN suppliers s ON s.key = p.supplier
    JOIN products alternative ON alternative.key = p.substitute
    LEFT JOIN shipments h ON h.key = o.shipment
"""
QUERIES = {
    "customer_phone": ("c.phone", "o.key = ?"),
    "customer_city": ("c.city", "o.key = ?"),
    "last_product": ("o.product", "c.key = ?"),
    "last_quantity": ("o.quantity", "c.key = ?"),
    "lead_time": ("s.lead_days", "p.key = ?"),
    "order_lead_time": ("s.lead_days", "o.key = ?"),
    "order_total": ("o.quantity * p.price", "o.key = ?"),
    "depot_or_stock": ("coalesce(h.depot, p.stock)", "o.key = ?"),
    "supplier_phone": ("s.phone", "p.key = ?"),
    "supplier_city": ("s.city", "p.key = ?"),
    "substitute_stock": ("alternative.stock", "p.key = ?"),
    "substitute_price": ("alternative.price", "p.key = ?"),
    "shipment_customer": ("c.key", "h.key = ?"),
    "shipment_city": ("c.city", "h.key = ?"),
    "shipment_weight": ("h.kg", "o.key = ?"),
    "unit_price": ("p.price", "o.key = ?"),
    "stock_value": ("p.stock * p.price", "p.key = ?"),
    "price_difference": ("(SELECT price FROM products WHERE key = ?) - p.price", "p.key = ?"),
    "phone_by_stock": ("iif(p.stock < o.quantity, s.phone, c.phone)", "o.key = ?"),
}


def load_split(split):
    return load_cases(questions.CASE_DIRECTORY / f"{split}.jsonl")


@pytest.fixture
def database():
    connection = sqlite3.connect(":memory:")
    for name in ("orders", "customers", "products", "suppliers", "shipments"):
        table = getattr(records, name.upper())
        columns = ["key", *next(iter(table.values()))._fields]
        connection.execute(f"CREATE TABLE {name} ({', '.join(f'[{c}]' for c in columns)})")
        rows = [(key, *record) for key, record in table.items()]
        connection.executemany(f"INSERT INTO {name} VALUES ({','.join('?' * len(columns))})", rows)
    yield connection
    connection.close()


@pytest.mark.parametrize("split", ["dev", "test"])
def test_case_files_are_current_and_agree_with_sql(split, database):
    cases = load_split(split)
    assert cases == [Case(**case) for case in questions.build_cases(split)]
    rows = getattr(questions, f"{split.upper()}_QUESTIONS")
    for case, (kind, _, *arguments) in zip(cases, rows, strict=True):
        column, condition = QUERIES[kind]
        query = f"SELECT {column} {JOINED_TABLES} WHERE {condition} ORDER BY o.key DESC"
        assert database.execute(query, arguments).fetchone() == (case.expected,), case.id


def test_unanticipated_test_kinds_are_held_out():
    dev_kinds = {case.tags[1] for case in load_split("dev")}
    for case in load_split("test"):
        assert (case.tags[1] in dev_kinds) == (case.tags[0] == "anticipated")


def test_answers_cannot_be_copied_or_guessed():
    cases = load_split("test")
    assert max(Counter(case.expected for case in cases).values()) <= 2
    for case in cases:
        assert str(case.expected).removesuffix(".0") not in case.input
        assert not any(is_correct(answer, case.expected) for _, _, answer in EXAMPLES)


async def test_tools_return_requested_fields_and_specific_errors():
    calls = [
        ("get_order", {"id": 362, "fields": ["shipment", "quantity"]}),
        ("get_customer", {"name": "oak", "fields": ["last_order"]}),
        ("get_product", {"name": "kettle", "fields": ["price"]}),
        ("get_supplier", {"name": "Slate", "fields": ["lead_days"]}),
        ("get_shipment", {"id": "S64", "fields": ["order"]}),
        ("calculate", {"a": 14, "op": "*", "b": 42.5}),
        ("get_shipment", {"id": "362", "fields": ["depot"]}),
        ("get_product", {"name": "vase", "fields": ["price"]}),
    ]

    async def call_tools(run, calls):
        results = [await TOOLS.call(run, name, arguments) for name, arguments in calls]
        return [result.data if result.success else result.error for result in results]

    results = await compare([call_tools], [Case(id="a", input=calls)], model=Model("local"))
    assert results.runs[0].output == [
        {"shipment": None, "quantity": 27},
        {"last_order": 362},
        {"price": 42.5},
        {"lead_days": 17},
        {"order": 333},
        595,
        "No shipment 362. Use get_order.",
        "No product vase.",
    ]


@pytest.mark.parametrize(
    ("output", "expected", "passed"),
    [
        ("$1,350.00", 1350.0, True),
        ("17 days", 17, True),
        ("york.", "York", True),
        ("170", 17, False),
        ("-115", 115, False),
        ("17 or 19", 17, False),
        ("York or Bath", "York", False),
        (None, 17, False),
    ],
)
def test_grader_accepts_only_the_expected_value(output, expected, passed):
    assert is_correct(output, expected) is passed


def test_reweighting_combines_the_intervals_of_both_strata():
    curve = reweight_strata((0.3, 0.0, 0.9), (-0.7, -1.1, 0.1))
    assert list(curve.loc[0]) == pytest.approx([0.3, 0.0, 0.9])
    assert list(curve.loc[50]) == pytest.approx([-0.2, -0.45, 0.3])
    assert list(curve.loc[100]) == pytest.approx([-0.7, -1.1, 0.1])
    assert describe_shares(curve["value"] < 0) == "31% to 100%"
    assert describe_shares(curve["value"].abs() > 0.25) == "0% to 4%, 56% to 100%"
    assert describe_shares(curve["low"] > 0) == "none"
