"""The shop's code. Each call that must not be repeated adds a line to calls.txt in the working directory."""

from pathlib import Path

from pydantic import BaseModel

from rolemesh import Context


class Receipt(BaseModel):
    order: str
    paid: bool


def record(order: str, call: str) -> str:
    with Path("calls.txt").open("a") as file:
        print(order, call, file=file)
    return f"{call} is done for {order}"


def look_up(order: str, memo: str) -> str:
    """Find an order."""
    return record(order, "look_up")


def refund(order: str, memo: str) -> str:
    """Refund an order."""
    return record(order, "refund")


def notify(order: str, memo: str) -> str:
    """Write to the customer."""
    return record(order, "notify")


def print_label() -> None:
    if Path("broken").exists():
        raise OSError("the printer is jammed")


async def desk(request: str, ctx: Context) -> str:
    """Carry out a request such as `Order A1: ask refund.` with one `ctx` call for each word."""
    order, *actions = request.removeprefix("Order ").replace(":", "").rstrip(".").split()
    for action in actions:
        if action == "ask":
            await ctx.ask("chat", f"Order {order}: .", system="You are the desk.")
        elif action == "checkpoint":
            await ctx.checkpoint("count", lambda: record(order, "checkpoint"))
        elif action == "customer":
            return f"{order} belongs to {ctx.metadata['customer']}"
        elif action == "print":
            print_label()
        elif action.startswith("payer"):
            await ctx.delegate("payer", f"Order {order}: {' '.join(action.split('+')[1:])}.")
        else:
            await ctx.tool(action, order=order, memo=f"{ctx.uuid()} at {ctx.now()}")
    return f"{order} is done"
