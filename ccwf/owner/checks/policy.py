"""The checks of a site's rules `secure`, `outputs` and `privacy`, each of which can come to defeat its purpose."""

from collections.abc import Iterator

from ...errors import ConfigError, listing
from ...gate.rules import why_files_stay
from ...site.approval.intake import SHORT_ID
from ..session import OwnerSession
from .verdict import Verdict


def check_outputs_rule(session: OwnerSession) -> Iterator[Verdict]:
    rules = session.settings().policy
    if not rules.outputs:
        return
    if reason := why_files_stay(rules, secure=rules.secure is not None):
        fix = "Remove `outputs: true` from settings.yaml, or the rule that keeps the files here."
        yield Verdict("outputs", f"it is true, but {reason}", fix)
    else:
        yield Verdict("outputs", "whoever may download a job's models can also fetch the files that it writes")


def check_privacy_rule(session: OwnerSession) -> Iterator[Verdict]:
    try:
        balance = session.jobs.account.read()
    except ConfigError as error:
        yield Verdict("privacy", "the account of the budget cannot be read", str(error))
        return
    if (rule := session.settings().policy.privacy) is None:
        return
    running = set(session.jobs.running())
    if earlier := [job.id[:SHORT_ID] for job in session.jobs.ran_without_noise() if job.id in running]:
        fix = "A running job keeps the policy that it started with. End it with abort_job."
        yield Verdict("privacy", f"a job from before the rule still runs without noise: {listing(earlier)}", fix)
    elif epsilon := balance.epsilon_left(rule):
        yield Verdict("privacy", f"only private jobs run here, and the budget has room for epsilon {epsilon:g}")
    else:
        yield Verdict("privacy", "only private jobs run here, and the budget has room for no more")


def check_secure_rule(session: OwnerSession) -> Iterator[Verdict]:
    if (rule := session.settings().policy.secure) is None:
        return
    site = session.kit.identity.name
    if rule.sites is None:
        yield Verdict("secure", f"only secure jobs run here, with at least {rule.min_contributors} contributors")
    elif site in rule.sites:
        yield Verdict("secure", f"only secure jobs run here, with exactly the contributors {listing(rule.sites)}")
    else:
        fix = f"Add {site} to `sites` under `secure` in settings.yaml. Until then it can contribute to no job."
        yield Verdict("secure", f"its list of sites lacks {site}", fix)
