"""The part of a summary that sets training alone against training together."""

from collections.abc import Iterator

from ...console.tables import aligned
from ...console.text import label
from ..baselines import ADD_EVALUATION, comparison, scores_alone, title_of_scores_alone
from ..paths import FILE_NAME
from ..recorded_result import RecordedResult
from ..text import counted

_SITES_SHOWN = 20
_METRICS_SHOWN = 4


def baseline_blocks(result: RecordedResult) -> Iterator[list[str]]:
    """Each site's gain or loss by the key metrics. Without a comparison, what each site scored alone."""
    if found := comparison(result):
        shown = [gains for gains in found.metrics if gains.is_key] or found.metrics[:1]
        if not any(gains.is_complete for gains in shown):  # such as an AUC, at a site that has only one class
            shown += [gains for gains in found.metrics if gains.is_complete][:1]
        for gains in shown:
            lines = [f"Gain by joining: {gains.title}", *_first_sites(gains.table(), numbers=4), gains.tally()]
            yield lines + [gains.everywhere] * bool(gains.everywhere)
        yield [found.models, *found.doubts]
        return
    for workflow in result.workflows:
        if "alone" in workflow:
            rows = scores_alone(workflow, _METRICS_SHOWN)
            lines = [f"{label(workflow['name'])}: {title_of_scores_alone(workflow)}", *_first_sites(rows, len(rows[0]))]
            yield lines + [ADD_EVALUATION] * (len(result.sites) > 1 and not result.error)


def _first_sites(rows: list[list[str]], numbers: int) -> list[str]:
    """The table's lines. So many columns after the first hold numbers."""
    lines = aligned(rows[: _SITES_SHOWN + 1], right=range(1, numbers + 1))
    if (rest := len(rows) - 1 - _SITES_SHOWN) > 0:
        lines.append(f"{FILE_NAME} has {counted(rest, 'more site')}.")
    return lines
