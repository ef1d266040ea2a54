"""The check of a site's rule `secure`, which no job could meet if its list of sites lacked the site itself."""

from collections.abc import Iterator

from ...errors import listing
from ..session import OwnerSession
from .verdict import Verdict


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
