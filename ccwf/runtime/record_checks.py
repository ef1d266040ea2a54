"""Checks of the record that a workflow commits: what is malformed or unfair in it, and what deserves a warning."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from ..codec import decoder, encode
from ..errors import Error, SiteError, listing
from ..execution.failed_tasks import has_failed
from ..protocol.pieces import MAX_RECORD
from ..protocol.plan import Plan
from ..tensors.average import RefusedUpdate
from ..workflow.records import Evaluations, Round, Score


def checked(record: Round | Evaluations, live: Collection[str], plan: Plan) -> Round | Evaluations:
    """Return the record as the server gets it: with plain types, and with refused updates listed under `absent`."""
    if not isinstance(record, Round | Evaluations):
        raise Error(f"a commit's record is a ccwf.Round or ccwf.Evaluations, not {type(record).__name__}")
    if isinstance(record, Round):
        if not plan.min_clients:
            check_same_tensors(record.contributors)
        contributors = {site: _without_tensor_names(score) for site, score in record.contributors.items()}
        record = replace(record, contributors=contributors)
    record = _with_plain_types(record)
    if plan.secure and any(record._score_sets()):
        raise Error("a secure job's record holds no site's score. Commit the totals that sum_scores returns")
    if plan.absent_on_error:
        _check_enough_are_left(record, len(live), plan.min_clients)
    record = _without_refused_scores(record)
    for scores in _averaged(record):
        check_all_or_none_counted(scores, "scores")
    if isinstance(record, Evaluations):
        return record
    if len(record.contributors) == len(live) and not any(score.examples for score in record.contributors.values()):
        raise Error(nothing_to_use(record.contributors))
    refused = {
        site: score.refused if has_failed(score) else f"its update was refused: {score.refused}"
        for site, score in record.contributors.items()
        if score.refused
    }
    accepted = {site: score for site, score in record.contributors.items() if site not in refused}
    return replace(record, contributors=accepted, absent=record.absent | refused)


def _check_enough_are_left(record: Round | Evaluations, live: int, min_clients: int) -> None:
    """Fail unless `min_clients` of the live sites are left without those whose task gave nothing.

    An evaluator counts while it can score any model, since one site's own model may be what makes the others fail.
    """
    if isinstance(record, Round):
        no_update = {site: score for site, score in record.contributors.items() if score.refused}
        no_score = {site: score for site, score in record.scores.items() if has_failed(score)}
    else:
        rows = {site: list(row.values()) for site, row in record.scores.items() if row}
        no_update = {}
        no_score = {site: row[0] for site, row in rows.items() if all(map(has_failed, row))}
        if no_score and len(no_score) == len(rows):
            raise SiteError(next(iter(no_score)), f"no evaluator could score any model ({_causes(no_score)})")
    for work, failed in (("train", no_update), ("evaluate", no_score)):
        if (left := live - len(failed)) < min_clients:
            too_few = f"too many sites could not {work}, which leaves {left} of the {min_clients} sites of min_clients"
            raise SiteError(next(iter(failed)), f"{too_few} ({_causes(failed)})")


def _causes(scores: Mapping[str, Score]) -> str:
    """Why these scores are refused. Sites with the same cause are named together."""
    sites_by_cause: dict[str, list[str]] = {}
    for site, score in scores.items():
        if score.refused:
            sites_by_cause.setdefault(score.refused, []).append(site)
    return "; ".join([f"{listing(sites, 5)}: {cause}" for cause, sites in sites_by_cause.items()][:5])


def _without_refused_scores(record: Round | Evaluations) -> Round | Evaluations:
    """Drop the scores that a site's gate has kept back, which has warned of them. They would read as 0 examples."""

    def given(scores: Mapping[str, Score]) -> dict[str, Score]:
        return {name: score for name, score in scores.items() if score.refused is None}

    if isinstance(record, Round):
        return replace(record, scores=given(record.scores))
    unscored = {
        model: f"no evaluator could score it ({_causes(scores)})"
        for model, scores in record.by_model().items()
        if all(map(has_failed, scores.values()))
    }
    rows = {site: given(row) for site, row in record.scores.items() if given(row) or not row}
    return replace(record, scores=rows, absent=record.absent | unscored)


def _without_tensor_names(score: Any) -> Any:
    """The server is not told which tensors an update left out. Anything but a `Score` is left for the type check."""
    return replace(score, omitted=()) if isinstance(score, Score) and score.omitted else score


def _with_plain_types(record: Round | Evaluations) -> Round | Evaluations:
    """Encode the record and decode it again, which checks its types and its size, and converts NumPy's numbers."""
    try:
        encoded = encode(record, enc_hook=lambda number: number.item())
        if len(encoded) <= MAX_RECORD:
            plain: Round | Evaluations = decoder(type(record)).decode(encoded)
            return plain
    except (msgspec.ValidationError, AttributeError, OverflowError, TypeError, ValueError) as error:
        raise Error(f"the record that was committed is malformed: {error}") from None
    raise Error(f"a commit's record takes at most {MAX_RECORD >> 20} MiB. Report fewer metrics")


def check_same_tensors(scores: Mapping[str, Score]) -> None:
    """Refuse an update that leaves out other tensors than the rest do.

    The majority of the sites decides which tensors are left out. In a tie, the fuller update does.
    """
    kinds = Counter(score.omitted for score in scores.values() if isinstance(score, Score) and score.examples)
    if len(kinds) > 1:
        usual = max(kinds, key=lambda omitted: (kinds[omitted], -len(omitted)))
        site, own = next((site, s.omitted) for site, s in scores.items() if s.examples and s.omitted != usual)
        if missing := sorted(set(own) - set(usual)):
            raise RefusedUpdate(site, f"tensor {missing[0]!r} is missing")
        raise RefusedUpdate(site, f"tensor {min(set(usual) - set(own))!r} is one that the other sites leave out")


def check_all_or_none_counted(scores: Mapping[str, Score], averaged: str) -> None:
    """Refuse an average in which only some sites gave a number of examples, since the others would count as 1."""
    uncounted = [site for site, score in scores.items() if not score.counted]
    counted = [site for site, score in scores.items() if score.counted and score.examples]
    if uncounted and counted:
        raise SiteError(
            uncounted[0],
            f"the {averaged} cannot be weighed, since {listing(counted, 3)} gave a number of examples and "
            f"{listing(uncounted, 3)} gave none. Give `examples` in every Result, or NUM_STEPS_CURRENT_ROUND in the "
            "`meta` of every FLModel",
        )


def nothing_to_use(scores: Mapping[str, Score]) -> str:
    """The error message that says why none of a round's updates has any weight."""
    if causes := _causes(scores):
        return f"no update of this round can be used ({causes})"
    if any(score.examples for score in scores.values()):
        return "site_weights gives no weight to any site that had examples in this round"
    return "no site had any examples to train on in this round"


def weight_warnings(scores: Mapping[str, Score], factors: Mapping[str, float]) -> Iterator[tuple[str, str | None]]:
    """Yield (message, site) for what is surprising in the weights of an average of updates."""
    if sum(not score.counted for score in scores.values()) > 1:
        but = ", but for site_weights" if factors else ""
        yield f"no site gave a number of examples with its update, so all weigh the same{but}", None
    for site in scores:
        if factors.get(site) == 0:
            yield "site_weights gives its updates no weight", site


def record_warnings(record: Round | Evaluations) -> Iterator[tuple[str, str]]:
    """Yield (message, site) for each site that is left out of the model or of a mean."""
    if isinstance(record, Round):
        for site, score in record.contributors.items():
            if not score.examples:
                yield "it had no examples to train on, and so no weight", site
    for scores in _averaged(record):
        for site, score in scores.items():
            names = [repr(name) for name in score.metrics if _is_left_out(score, name)]
            if not score.examples:
                yield "it had no examples to score with, and is left out of the means", site
            elif names:
                yield f"its {listing(names, 3)} was not finite, and is left out of the mean", site


def _is_left_out(score: Score, name: str) -> bool:
    """Whether a metric's value is not finite, and ought to be. A site may lack a mean's cases, or a class of an AUC."""
    part = score.pooled.get(name)
    may_be_undefined = part is not None and (part.kind == "auc" or part.count == 0)
    return not math.isfinite(score.metrics[name]) and not may_be_undefined


def _averaged(record: Round | Evaluations) -> list[Mapping[str, Score]]:
    """Each set of scores, by site, over which a mean is taken."""
    if isinstance(record, Round):
        return [record.scores, record.previous.scores] if record.previous else [record.scores]
    return list(record.by_model().values())
