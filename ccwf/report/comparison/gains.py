"""Each site's scores alone and together in one run, for a comparison with other runs."""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

from ...protocol.results import ALONE, BEST, LAST
from ..baselines import SAME_DATA, comparison
from ..recorded_result import RecordedResult

TOGETHER = "together"
Values: TypeAlias = dict[str, dict[str, float | None]]
"""By metric, and then by site."""


class SiteScores(NamedTuple):
    """How each site has scored the run's models on its own data."""

    models: dict[str, Values]
    """Under ALONE those of each site's own model, and under TOGETHER those of the shared one. Either may be empty."""
    tallies: dict[str, str]
    """For each metric, at how many sites joining is a gain. Only a run that has trained both ways has them."""
    which: str
    """Sentences that say which models those are. They may be one run's best, and another's last."""


def site_scores(result: RecordedResult) -> SiteScores:
    """From the run's last evaluation. A run that has trained only alone is a baseline for the others."""
    if both := comparison(result):
        alone = {gains.metric: {row.site: row.alone for row in gains.sites} for gains in both.metrics}
        together = {gains.metric: {row.site: row.together for row in gains.sites} for gains in both.metrics}
        verdicts = {gains.metric: [gains.verdict(row) for row in gains.sites] for gains in both.metrics}
        tallies = {metric: f"{each.count('gain'):,} of {len(each):,}" for metric, each in verdicts.items()}
        which = both.models + f" {SAME_DATA}" * (SAME_DATA in both.doubts)
        return SiteScores({ALONE: alone, TOGETHER: together}, tallies, which)
    rows: dict[str, Any] = next((w["evaluations"] for w in reversed(result.workflows) if w.get("evaluations")), {})
    shared = BEST if any(BEST in row for row in rows.values()) else LAST
    alone = _values({site: row.get(f"{site} {ALONE}") for site, row in rows.items()})
    together = _values({site: row.get(shared) for site, row in rows.items()} if has_shared_model(result) else {})
    return SiteScores({ALONE: alone, TOGETHER: together}, {}, f"Together: its {shared} model." * bool(together))


def has_shared_model(result: RecordedResult) -> bool:
    """False for a run that has trained only alone. Its `last` is the job's first model, which nobody has trained."""
    trained = [workflow for workflow in result.workflows if workflow.get("rounds")]
    return not trained or not all(ALONE in workflow for workflow in trained)


def _values(scores: dict[str, dict[str, Any] | None]) -> Values:
    values: Values = defaultdict(dict)
    for site, score in scores.items():
        for metric, value in score["metrics"].items() if score and score["examples"] else ():
            values[metric][site] = value
    return dict(values)
