"""Whether the admin who signed an order still may. Sites do not see the roster, so only the server can tell."""

from collections.abc import Mapping

from ..errors import NotAuthorized
from ..job.links import is_probe
from ..kit.roster import Member
from ..protocol.order import Order
from ..trust.certificates import Signer, holder_of
from ..trust.roles import require


def require_standing(members: Mapping[str, Member], certificate: bytes, order: Order, submitter: Signer) -> None:
    """Raises NotAuthorized if the kit with that certificate has been removed or replaced, or has lost the role."""
    name = holder_of(certificate).name
    if (member := members.get(name)) is None:
        raise NotAuthorized(f"{name}, who signed the job, is no longer in the project.")
    if not member.holds(certificate):
        change = "replaced" if member.signing else "replaced or renewed"
        raise NotAuthorized(f"the kit with which {name} signed the job has been {change}.")
    admin = Signer(member.kind, member.name, member.org, member.role)
    require(admin, "probe" if is_probe(order) else "manage" if order.attempt else "submit", submitter)
