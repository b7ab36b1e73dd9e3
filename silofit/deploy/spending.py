"""`silofit budget`: what a site has spent, and what an ε would buy."""

import math

from silofit_client.gate.budget import Budget, Spending
from silofit_client.gate.ledger import Ledger
from silofit_client.gate.policy import Policy
from silofit_common.maths.accounting import cost_of, epsilon_of
from silofit_common.names import counted
from silofit_common.text_table import TextTable
from silofit_server.private.stages import forecast


def spending_text(policy: Policy) -> str:
    if policy.ledger is None:
        return "This policy keeps no budget. Give it max_epsilon, or a ledger."
    entries = Budget(Ledger(policy.ledger), policy).entries()
    delta = policy.max_delta
    runs: dict[tuple[str, str], list[Spending]] = {}
    for each in entries:
        runs.setdefault((each.account, each.run), []).append(each)
    lines = [
        [own[0].time, account, own[0].purpose, f"{len(own):,}", f"{epsilon_of(sum(e.cost for e in own), delta):.3g}"]
        for (account, _), own in runs.items()
    ]
    table = TextTable(["began", "site of a local run", "job", "answers", "ε alone"], lines)
    blocks = [table.as_text(left=3)] if lines else []
    for account in dict.fromkeys(each.account for each in entries) or [""]:
        spent = Budget(Ledger(None), policy, account).spent(entries)
        text = (
            f"{f'At {account!r}, s' if account else 'S'}pent in all: ε = {epsilon_of(spent, delta):.3g} at δ = "
            f"{delta:g}"
        )
        if policy.max_epsilon:
            left = epsilon_of(max(cost_of(policy.max_epsilon, delta) - spent, 0.0), delta)
            text += (
                f", of max_epsilon = {policy.max_epsilon:g}. One more job may have ε = "
                f"{math.floor(left * 1000) / 1000:g}"
            )
        blocks.append(text + ".")
    return "\n".join(blocks)


def forecast_text(epsilon: float, delta: float, rows: int, terms: int, dilution: float) -> str:
    excess, widening = forecast(epsilon, delta, rows, terms, dilution)
    opening = f"At ε = {epsilon:g} and δ = {delta:g}, with {counted(rows, 'row')} and {counted(terms, 'term')},"
    if excess > 0.25:
        return f"{opening} the noise would be about as large as the data. An exact fit needs more rows or a larger ε."
    return (
        f"{opening} noise should add about {100 * excess:.2g}% to an exact fit's MSE, and make its intervals "
        f"{widening:.2g} times as wide. Skewed columns and loose bounds cost more."
    )
