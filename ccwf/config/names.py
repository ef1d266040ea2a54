"""What may name a site, a job or a workflow. Names become directories, certificates and keys of the result."""

import re
from collections.abc import Iterator, Sequence

from .text_file import CONTROLS

RESERVED = ("server", "ca", "last", "best")
MAX_LENGTH = 64  # the limit of a certificate's common name


def name_fault(name: str) -> str | None:
    """Why a participant cannot have this name, as words that can follow it."""
    if not 0 < len(name) <= MAX_LENGTH:
        return f"must have 1 to {MAX_LENGTH} characters."
    if odd := re.search(r"[^A-Za-z0-9_.@-]", name):
        return f"holds {odd[0]!r}. Use ASCII letters, digits and '_.-@'."
    if name[0] in "@.-":
        return f"must not start with {name[0]!r}."
    return "must not hold '..'." if ".." in name else None


def site_faults(names: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield (position, fault) for each name that cannot be in this list of sites."""
    seen: dict[str, str] = {}
    for position, name in enumerate(names):
        if fault := name_fault(name):
            yield position, f"the site name {name!r:.80} {fault}"
        elif name.lower() in RESERVED:
            yield position, f"the site name {name!r} is reserved, as are all of {', '.join(RESERVED)}."
        elif (earlier := seen.get(name.lower())) == name:
            yield position, f"the site {name!r} is named twice."
        elif earlier:
            yield position, f"the site names {earlier!r} and {name!r} differ only in case."
        seen[name.lower()] = name


def label_fault(name: str) -> str | None:
    """Why a job or a workflow cannot have this name, as words that can follow it."""
    if not name.strip() or len(name.encode(errors="replace")) > 200:
        return "must have 1 to 200 bytes."
    if name.startswith(".") or re.search(r"[/\\=]", name) or CONTROLS.search(name):
        return "must not start with '.', or hold a slash, '=' or a control character."
    return None
