"""What each admin role may do. The server applies it to every request, and a site to every order."""

from typing import Literal

from ..errors import NotAuthorized
from .certificates import Signer

Right = Literal["view", "probe", "submit", "manage", "operate", "govern"]

# Whose jobs, or which sites, each role's right reaches. A right that is not listed is refused.
_REACH: dict[str, dict[Right, Literal["all", "org", "own"]]] = {
    "member": {"view": "all"},
    "lead": {"view": "all", "probe": "all", "submit": "all", "manage": "own"},
    "org_admin": {"view": "all", "probe": "all", "manage": "org", "operate": "org"},
    "project_admin": dict.fromkeys(("view", "probe", "submit", "manage", "operate", "govern"), "all"),
}
_WORDS: dict[Right, str] = {
    "view": "view the project",
    "probe": "check links",
    "submit": "submit jobs",
    "manage": "manage jobs",
    "operate": "operate sites",
    "govern": "operate the server",
}


def require(admin: Signer, right: Right, owner: Signer | None = None) -> None:
    """Raise NotAuthorized unless the admin has that right over `owner`: the job's submitter, or the site."""
    reach = _REACH.get(admin.role, {}).get(right) if admin.kind == "admin" else None
    who = f"{admin.name} ({admin.role or admin.kind})"
    if reach is None:
        raise NotAuthorized(f"{who} may not {_WORDS[right]}. Ask a project_admin.")
    if reach == "own" and (owner is None or owner.name != admin.name):
        raise NotAuthorized(f"{who} may {_WORDS[right]} only if they submitted them. Ask a project_admin.")
    if reach == "org" and (owner is None or not admin.org or owner.org != admin.org):
        raise NotAuthorized(f"{who} may {_WORDS[right]} only within their own org. Ask a project_admin.")
