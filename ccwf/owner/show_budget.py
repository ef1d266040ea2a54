"""The owner's command that shows the site's privacy budget."""

from collections.abc import Iterator
from typing import Any

from ..console.commands import command
from ..console.tables import table
from ..protocol.policy import PrivacyRule
from ..site.approval.intake import SHORT_ID
from ..site.budget.account import Balance, Charge
from ..workflow.privacy import cost_in_words, epsilon_for, fits
from .job_summary import when
from .session import OwnerSession

NO_RULE = "This site has no privacy budget: its policy has no rule `privacy`."
_HOW_IT_ADDS = "Costs add up in rho, and not in epsilon."
_NOT_COVERED = "The budget does not cover what other jobs have shown of the data: {:,} ran here without noise."


@command
def show_budget(session: OwnerSession) -> None:
    """Show the privacy budget: what each job has spent or reserved, and what is left."""
    rule = session.settings().policy.privacy
    balance = session.jobs.account.read()
    other_jobs = len(session.jobs.ran_without_noise())
    blocks = [_totals(balance, rule) if rule else NO_RULE, _jobs(balance)]
    if rule and other_jobs:
        blocks.append(_NOT_COVERED.format(other_jobs))
    session.output.answer(_as_value(balance, rule) | {"jobs_not_private": other_jobs}, "\n\n".join(blocks))


def _totals(balance: Balance, rule: PrivacyRule) -> str:
    return "\n".join(f"{title:<10}{text}" for title, text in _total_lines(balance, rule))


def _total_lines(balance: Balance, rule: PrivacyRule) -> Iterator[tuple[str, str]]:
    yield "budget", cost_in_words(rule.budget)
    yield "patient", f"all rows with one id in the column {rule.patient!r}" if rule.patient else "each row"
    yield "spent", f"rho {balance.spent:.4g}, which is epsilon {epsilon_for(balance.spent, rule.delta):.4g}"
    yield "reserved", f"rho {balance.reserved:.4g}"
    if epsilon := balance.epsilon_left(rule):
        yield "left", f"rho {balance.left(rule):.4g}, which allows one job of up to epsilon {epsilon:g}"
    elif fits(balance.spent + balance.reserved, rule.rho):
        yield "left", "nothing"
    else:
        yield "left", "nothing: the jobs below come to more than the policy now allows"


def _jobs(balance: Balance) -> str:
    if not balance.charges:
        return "No private job has run here."
    head = ["job", "name", "submitter", "accepted", "epsilon", "delta", "rho", "spent", "reserved"]
    return f"{table(head, map(_row, balance.charges.values()))}\n\n{_HOW_IT_ADDS}"


def _row(charge: Charge) -> list[str]:
    figures = (charge.epsilon, charge.delta, charge.rho, charge.spent, charge.reserved)
    return [charge.job[:SHORT_ID], charge.name, charge.submitter, when(charge.time), *map("{:.4g}".format, figures)]


def _as_value(balance: Balance, rule: PrivacyRule | None) -> dict[str, Any]:
    return {
        "budget": rule and {"epsilon": rule.epsilon, "delta": rule.delta, "rho": rule.rho},
        "patient": rule and (rule.patient or False),
        "spent": {"epsilon": rule and epsilon_for(balance.spent, rule.delta), "rho": balance.spent},
        "reserved": {"rho": balance.reserved},
        "left": rule and {"epsilon": balance.epsilon_left(rule), "rho": balance.left(rule)},
        "jobs": [
            {
                "job_id": charge.job,
                "job_name": charge.name,
                "submitter": charge.submitter,
                "accept_time": charge.time,
                "epsilon": charge.epsilon,
                "delta": charge.delta,
                "rho": charge.rho,
                "spent": charge.spent,
                "reserved": charge.reserved,
            }
            for charge in balance.charges.values()
        ],
    }
