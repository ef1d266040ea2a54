"""How the sites' offers become the levels of a column."""

from collections import defaultdict
from collections.abc import Sequence

from .variables import MAX_FOUND_LEVELS, Level, in_order, level_key, one_spelling

TOO_MANY = f"it has more than {MAX_FOUND_LEVELS} levels, as a column of names, ids, dates or measurements has"
NONE_SHARED = "no two sites share a level, as with ids, or with levels that each site spells in its own way"
ALL_RARE = "no site holds a level often enough to name it, as with names or ids, or with very small sites"


def agreed_levels(offers: Sequence[Sequence[Level] | None], has_values: bool) -> list[Level] | str:
    """All levels that any site offers, or why the column is refused. None is the offer of a site with too many."""
    offered = defaultdict(list)  # for each level, how each site that offers it spells it
    for offer in offers:
        for level in offer or ():
            offered[level_key(level)].append(level)
    if None in offers or len(offered) > MAX_FOUND_LEVELS:
        return TOO_MANY
    if has_values and not offered:
        return ALL_RARE
    if sum(len(offer or ()) > 1 for offer in offers) > 1 and max(map(len, offered.values())) == 1:
        return NONE_SHARED
    return [one_spelling(offered[key]) for key in in_order(offered)]
