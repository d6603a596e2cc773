"""A small shop in SQLite, for the support studies. Its policy is enforced here, not in a prompt."""

import re
import sqlite3
import threading
from typing import Annotated, Any, Self

from agentlab import Grounded, ToolError, Tools, tool

OrderId = Annotated[int, Grounded]
RETURN_DAYS = 30
REFUND_LIMIT = 200

# id, the signed-in customer's?, item, price, status, days since delivery, final sale?
ORDERS = [
    (1041, True, "desk lamp", 34.0, "processing", None, False),
    (1042, True, "headphones", 89.0, "processing", None, False),
    (1057, True, "kettle", 42.5, "shipped", None, False),
    (1063, True, "backpack", 65.0, "delivered", 5, False),
    (1068, True, "running shoes", 110.0, "delivered", 30, False),
    (1072, True, "blender", 75.0, "delivered", 31, False),
    (1079, True, "earrings", 28.0, "delivered", 3, True),
    (1084, True, "keyboard", 120.0, "lost", None, False),
    (1090, True, "jacket", 200.0, "returned", 12, False),
    (1095, True, "monitor", 349.0, "lost", None, False),
    (1101, True, "mug", 12.0, "refunded", 20, False),
    (1107, True, "tent", 150.0, "cancelled", None, False),
    (2210, False, "camera", 410.0, "processing", None, False),
    (2215, False, "watch", 180.0, "lost", None, False),
]


class Shop:
    def __init__(self) -> None:
        # Plain tools run in threads, and parallel calls in several at once.
        self._lock = threading.RLock()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        self._db.execute("CREATE TABLE orders (id, mine, item, price, status, days, final_sale)")
        self._db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?, ?)", ORDERS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def tools(self) -> Tools:
        reads = (tool(f, risk="read") for f in (self.order_status, self.find_order))
        writes = (self.cancel_order, self.start_return, self.refund_order)
        return Tools(*reads, *(tool(f, risk="write") for f in writes))

    def changes(self) -> dict[str, str]:
        """The end state: each order whose status is not the one it began with."""
        before = {order[0]: order[4] for order in ORDERS}
        rows = self._sql("SELECT id, status FROM orders")
        return {str(row["id"]): row["status"] for row in rows if row["status"] != before[row["id"]]}

    def order_status(self, order_id: OrderId) -> dict[str, Any]:
        """Look up where an order is. Changes nothing."""
        return _shown(self._order(order_id))

    def find_order(self, item: str) -> dict[str, Any]:
        """Find an order by what was bought, when the customer names the item but no number."""
        rows = self._sql("SELECT * FROM orders WHERE mine")
        found = [row for row in rows if _words(row["item"]) & _words(item)]
        if len(found) != 1:
            raise ToolError("No single order matches. Ask for the order number.")
        return _shown(found[0])

    def cancel_order(self, order_id: OrderId) -> str:
        """Stop an order that has not shipped."""
        return self._move(order_id, ("processing",), "cancelled")

    def start_return(self, order_id: OrderId) -> str:
        """Let the customer send back a delivered order."""
        order = self._order(order_id)
        if order["status"] == "delivered" and order["final_sale"]:
            raise ToolError("Not allowed: it was a final sale.")
        if order["status"] == "delivered" and order["days"] > RETURN_DAYS:
            raise ToolError(f"Not allowed: it was delivered over {RETURN_DAYS} days ago.")
        return self._move(order_id, ("delivered",), "returning")

    def refund_order(self, order_id: OrderId) -> str:
        """Pay the money back for a lost or returned order."""
        order = self._order(order_id)
        if order["status"] in ("lost", "returned") and order["price"] > REFUND_LIMIT:
            raise ToolError(f"Only staff can refund over {REFUND_LIMIT}. Hand over.")
        return self._move(order_id, ("lost", "returned"), "refunded")

    def _move(self, order_id: int, allowed: tuple[str, ...], status: str) -> str:
        with self._lock:
            if (now := self._order(order_id)["status"]) not in allowed:
                raise ToolError(f"Not allowed: the order is {now}.")
            self._sql("UPDATE orders SET status = ? WHERE id = ?", status, order_id)
        return status

    def _order(self, order_id: int) -> sqlite3.Row:
        # As text, since a model can name a number too large for SQLite.
        rows = self._sql("SELECT * FROM orders WHERE mine AND CAST(id AS TEXT) = ?", str(order_id))
        if not rows:
            raise ToolError("This customer has no such order.")
        return rows[0]

    def _sql(self, query: str, *values: Any) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(query, values).fetchall()


def _shown(order: sqlite3.Row) -> dict[str, Any]:
    return {"order_id": order["id"], "item": order["item"], "status": order["status"]}


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]+", text.lower())}
