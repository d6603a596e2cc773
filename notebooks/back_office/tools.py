"""One lookup for each table, and arithmetic. Every design gets these tools."""

import operator
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from agentlab import ToolError, Tools, tool
from back_office import records

_FieldName = TypeVar("_FieldName")
# A lookup returns only the requested fields: in a whole record, a small model follows others.
Fields = Annotated[list[_FieldName], Field(max_length=2)]
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_TABLES: dict[str, Mapping[Any, NamedTuple]] = {
    "order": records.ORDERS,
    "customer": records.CUSTOMERS,
    "product": records.PRODUCTS,
    "supplier": records.SUPPLIERS,
    "shipment": records.SHIPMENTS,
}
# Keys are unique across the tables, so an error can name the tool that accepts a key.
_INDEX = {
    str(key).casefold(): (table_name, record)
    for table_name, table in _TABLES.items()
    for key, record in table.items()
}


def _read_fields(table_name: str, key: int | str, fields: Sequence[str]) -> dict[str, Any]:
    if (entry := _INDEX.get(str(key).casefold())) is None:
        raise ToolError(f"No {table_name} {key}.")
    actual_table_name, record = entry
    if actual_table_name != table_name:
        raise ToolError(f"No {table_name} {key}. Use get_{actual_table_name}.")
    return {field: getattr(record, field) for field in fields}


def get_order(
    id: int, fields: Fields[Literal["customer", "product", "quantity", "shipment"]]
) -> dict[str, Any]:
    """Shipment is null if not shipped."""
    return _read_fields("order", id, fields)


def get_customer(
    name: str, fields: Fields[Literal["city", "phone", "last_order"]]
) -> dict[str, Any]:
    """Reads a customer."""
    return _read_fields("customer", name, fields)


def get_product(
    name: str, fields: Fields[Literal["price", "stock", "supplier", "substitute"]]
) -> dict[str, Any]:
    """Reads a product."""
    return _read_fields("product", name, fields)


def get_supplier(
    name: str, fields: Fields[Literal["city", "phone", "lead_days"]]
) -> dict[str, Any]:
    """Reads a supplier."""
    return _read_fields("supplier", name, fields)


def get_shipment(id: str, fields: Fields[Literal["order", "depot", "kg"]]) -> dict[str, Any]:
    """Reads a shipment."""
    return _read_fields("shipment", id, fields)


def calculate(a: float, op: Literal["+", "-", "*"], b: float) -> float:
    """Does arithmetic."""
    return float(round(_OPERATORS[op](a, b), 2))


_FUNCTIONS = (get_order, get_customer, get_product, get_supplier, get_shipment, calculate)
TOOLS = Tools(*(tool(function, risk="read") for function in _FUNCTIONS))
