"""The checks of a site's rules `secure` and `outputs`, each of which can be set so that it defeats its purpose."""

from collections.abc import Iterator

from ...errors import listing
from ...gate.rules import why_files_stay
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
