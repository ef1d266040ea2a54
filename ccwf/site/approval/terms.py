"""What an approval covers. Jobs with the same terms need only one, so that a sweep over numbers asks once."""

import hashlib
import json

from ...job.integration import integration_of
from ...protocol.order import Order
from ...protocol.policy import SECURE_KEY, SKIP_SUFFIX, is_number_or_boolean
from ...trust.certificates import Signer


def fixed_overrides(order: Order) -> dict[str, str]:
    """The overrides that belong to the job's terms: all but those that put a number or boolean in the place of one."""
    if not order.overrides.keys() >= set(order.beyond_numbers):
        return order.overrides  # an integration knows a key by another name, so which one is meant is unknown here
    declared = set(order.beyond_numbers)
    return {
        key: text
        for key, text in order.overrides.items()
        if key in declared or not is_number_or_boolean(text) or _is_privacy_setting(key, order)
    }


def _is_privacy_setting(key: str, order: Order) -> bool:
    """Whether the key is that of a boolean or a number which no approval leaves open."""
    arguments = ("private_p2p", "epsilon", "delta") if order.privacy else ("private_p2p",)
    return key == SECURE_KEY or key.rpartition(".")[2] in arguments or key.endswith(SKIP_SUFFIX)


def terms_of(order: Order, submitter: Signer, data: str | None) -> str:
    """The digest of the job's terms. `data` is the path that the site would give it.

    The first model is named by the bundle, by a fixed override, or by `start_from`. Stored approvals are found by this
    digest, so it must not change. Empty terms are left out, so that a later release can add some.
    """
    start = order.start_from
    terms = {
        "bundle": order.bundle,
        "name": order.name,
        "submitter": [submitter.name, submitter.org],
        "sites": sorted(order.sites),
        "first_site": integration_of(order.layout).first_site_is_special and order.sites[:1],
        "data": data,
        "overrides": list(fixed_overrides(order).items()),
        "beyond_numbers": sorted(order.beyond_numbers),
        "privacy": [[cost.epsilon, cost.delta] for cost in order.privacy],
        "start_from": start
        and [start.job, start.name, start.digest or repr(start.checkpoint and start.checkpoint[:3])],
    }
    given = {name: value for name, value in terms.items() if value}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()
