"""What the summary and the report say of a private job: its guarantee, and what that rests on."""

from decimal import ROUND_CEILING, Context
from typing import NamedTuple

from ..console.text import label
from ..errors import listing
from .recorded_result import RecordedResult


class PrivacyClaim(NamedTuple):
    """The guarantee in one sentence, and its conditions in one each."""

    guarantee: str
    conditions: list[str]


def privacy_claim(result: RecordedResult) -> PrivacyClaim | None:
    """None unless the engine has added the noise. Noise from a job's own code or filters cannot be vouched for."""
    if (privacy := result.privacy) is None:
        return None
    unit = label(privacy["unit"])
    epsilon, delta, rho = (rounded_up(privacy[key]) for key in ("epsilon", "delta", "rho"))
    return PrivacyClaim(
        f"It is differentially private for each {unit}, with epsilon {epsilon} and delta {delta} (rho {rho}).",
        [
            "The job uses no patient ids, so a patient with k rows at a site costs k squared times rho."
            if unit == "row"
            else "Each site's ids must put all rows of a patient together.",
            "A patient who is at k sites costs k times rho.",
            f"Any code of the job's must compute each {unit}'s part on its own. Only the owners' approval checks that.",
            _budgets(result),
            "The guarantee does not cover when the sites sent their messages, nor whether the job failed.",
        ],
    )


def rounded_up(value: float) -> str:
    """Four digits that claim no more than is true."""
    return f"{float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(value))):g}"


def _budgets(result: RecordedResult) -> str:
    """The figures are of this job alone, so it matters which sites add up the cost of all their jobs."""
    keepers = set(result.provenance.get("sites_with_budget", ()))
    with_budget = [label(site) for site in result.sites if site in keepers]
    without = [label(site) for site in result.sites if site not in keepers]
    alone = "The figures are for this job alone."
    if not with_budget:
        return f"{alone} No site has reported a budget over all its jobs."
    if not without:
        return f"{alone} Every site has a budget over all its jobs."
    return f"{alone} A budget over all jobs is kept by {listing(with_budget)}, and not by {listing(without)}."
