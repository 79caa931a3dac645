"""Looks up and refunds the orders that customers have placed with the bank.

The customer is named in the run's metadata, which neither the ticket nor the model can choose.
"""

import csv
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from contracts import Order, Refund

from rolemesh import Context, PermanentError

ORDERS = Path(__file__).with_name("orders.csv")
REFUNDS = Path(__file__).with_name("refunds.db")


def find_order(order_id: str, ctx: Context) -> Order:
    """Look up one of the customer's orders."""
    with ORDERS.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if (row["id"], row["customer"]) == (order_id.strip().upper(), ctx.metadata.get("customer")):
                return Order.model_validate(row)
    raise PermanentError("the customer has no such order")


def refund(order_id: str, ctx: Context) -> Refund:
    """Refund an order in full."""
    order = find_order(order_id, ctx)
    with _ledger() as ledger:
        ledger.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (order.id, order.pounds, ctx.run_id))
        [(run_id,)] = ledger.execute("SELECT run_id FROM refunds WHERE order_id = ?", (order.id,))
    if run_id != ctx.run_id:
        raise PermanentError("the order was refunded earlier")
    return Refund(order_id=order.id, pounds=order.pounds)


def refunds_made(_: object, ctx: Context) -> list[Refund]:
    """What this run has really refunded, whatever the model says that it did."""
    with _ledger() as ledger:
        rows = ledger.execute("SELECT order_id, pounds FROM refunds WHERE run_id = ? ORDER BY 1", (ctx.run_id,))
        return [Refund(order_id=order_id, pounds=pounds) for order_id, pounds in rows]


@contextmanager
def _ledger() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(REFUNDS)) as ledger, ledger:
        ledger.execute("CREATE TABLE IF NOT EXISTS refunds (order_id TEXT PRIMARY KEY, pounds TEXT, run_id TEXT)")
        yield ledger
