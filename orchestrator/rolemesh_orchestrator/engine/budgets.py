"""This module finds the budgets that apply to a run. A model call reserves from them in the store before it is made."""

from rolemesh_protocol.errors import Code
from rolemesh_protocol.mesh.model import Budget
from rolemesh_protocol.messages.result import Failure, ScopedBudget
from rolemesh_protocol.runs.records import RunHead


def for_run(head: RunHead, budget: Budget | None) -> tuple[ScopedBudget, ...]:
    """The budgets of the run's ancestors, and the workflow's own. Raising a run's budget raises its children's."""
    inherited = tuple(each for each in head.budgets if each.scope != head.id)
    tokens, usd = (budget.tokens, budget.usd) if budget else (None, None)
    if (raised := head.raised) and head.depth:
        tokens = tokens and max(tokens, raised.tokens or 0)
        usd = usd and max(usd, raised.usd or 0)
    elif raised:
        tokens = raised.tokens or tokens
        usd = raised.usd or usd
    return (*inherited, ScopedBudget(scope=head.id, tokens=tokens, usd=usd)) if tokens or usd else inherited


def overspent(head: RunHead) -> Failure | None:
    """The failure for a run that is past a budget. That can happen because a handler's own usage is not reserved."""
    usage = head.usage
    for budget in head.budgets:
        if (budget.tokens and usage.tokens > budget.tokens) or (budget.usd and (usage.usd or 0) > budget.usd):
            message = (
                f"handlers have reported {usage.tokens:,} tokens and ${usage.usd or 0:,.4f}, which is past the "
                f"budget. Raise it with `rolemesh runs resume {budget.scope} --tokens N` or `--usd N`"
            )
            return Failure(code=Code.BUDGET_EXCEEDED, message=message)
    return None
