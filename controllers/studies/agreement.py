"""How the sites' offers become the levels of a column."""

from collections import Counter
from collections.abc import Sequence

from .variables import MAX_FOUND_LEVELS, Level, in_order

TOO_MANY = f"it has more than {MAX_FOUND_LEVELS} levels, as a column of names, ids, dates or measurements has"
NONE_SHARED = "no two sites share a level, as with ids, or with levels that each site spells in its own way"
ALL_RARE = "no site holds a level often enough to name it, as with names or ids, or with very small sites"


def agreed_levels(offers: Sequence[Sequence[Level] | None], has_values: bool) -> list[Level] | str:
    """All levels that any site offers, or why the column is refused. None is the offer of a site with too many."""
    sites_by_level = Counter(level for offer in offers for level in offer or ())
    if None in offers or len(sites_by_level) > MAX_FOUND_LEVELS:
        return TOO_MANY
    if has_values and not sites_by_level:
        return ALL_RARE
    if sum(len(offer or ()) > 1 for offer in offers) > 1 and max(sites_by_level.values()) == 1:
        return NONE_SHARED
    return list(in_order(sites_by_level))
