"""Whether the admin who signed a queued job still has the right to. Only the server can tell: it has the roster."""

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
    if is_probe(order):
        require(admin, "probe", submitter)
    elif order.attempt:
        require(admin, "manage", submitter)
    else:
        require(admin, "submit", submitter)
