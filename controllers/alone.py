"""The baseline: each site trains the job's first model on its own data only, and keeps the result there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import ccwf


@dataclass
class Progress:
    """How one site's training stands. It is kept with the site's model, so its fields are a stored format."""

    round: int
    """The last round that the site has trained."""
    best_round: int | None = None
    best_value: float | None = None
    stale: int = 0
    """The rounds since the best one that count towards `patience`."""


class AloneClient(ccwf.ClientSideController):
    """The half of `alone` that runs at each site. The sites keep in step only so that a round has one record."""

    settings: Alone

    async def run(self) -> None:
        leader = self.starting_site or self.sites[0]
        self._model = await self.starting_model(shared=True)
        self._progress = Progress(round=self.settings.start_round - 1)
        if (kept := await self._kept_alone()) and kept.model:
            self._model, self._progress = kept.model, Progress(**kept.state)

        for round in self.rounds:
            # This is one round, unless the site has been away or has lost its files. It then makes up for the others.
            trained = scored = None
            while self._progress.round < round and not self._has_stopped:
                trained, scored = await self._train_one_round()
            await self.send(leader, ("trained", round), (trained, scored, self._choice(), self._has_stopped))
            if self.site == leader:
                await self._commit_all(round)
            await self.receive(("closed", round), leader)

    async def _train_one_round(self) -> tuple[ccwf.Score, ccwf.Score | None]:
        """Train and score the site's model, and keep it at the site."""
        progress = self._progress
        progress.round += 1
        update = await self.train(self._model, progress.round)
        self._model = update.model
        scored = await self.evaluate(update.model, progress.round) if self.settings.evaluate_rounds else None
        is_best = bool(update.score.examples) and scored is not None and self._rank(scored)
        await self._keep_alone(progress.round, update.model, asdict(progress), best=is_best)
        return update.score, scored

    def _rank(self, score: ccwf.Score) -> bool:
        """Compare the round's score with the site's best, and return whether it is better. The first of equals wins."""
        progress = self._progress
        value = score.metrics.get(self.settings.key_metric or "") if score.examples else None
        if value is None:
            return False
        if math.isfinite(value) and (progress.best_value is None or self._gain(value, progress.best_value) > 0):
            progress.best_round, progress.best_value, progress.stale = progress.round, value, 0
            return True
        progress.stale += progress.best_value is not None
        return False

    def _gain(self, value: float, over: float) -> float:
        return over - value if self.settings._direction() == "min" else value - over

    @property
    def _has_stopped(self) -> bool:
        """Whether this site has spent its `patience`, or reached `stop_at`. The others go on."""
        best, stop_at = self._progress.best_value, self.settings.stop_at
        has_reached = best is not None and stop_at is not None and self._gain(best, stop_at) >= 0
        return has_reached or self._progress.stale >= (self.settings.patience or math.inf)

    def _choice(self) -> tuple[int, str | None]:
        """The round whose model stands for this site, and the metric that chose it. Without one it is the last."""
        progress = self._progress
        return (
            (progress.round, None) if progress.best_round is None else (progress.best_round, self.settings.key_metric)
        )

    async def _commit_all(self, round: int) -> None:
        """Commit the record of all sites' round. The commit has no model, so `last` and `best` stay as they are."""
        settings = self.settings
        replies = await self.gather(("trained", round), self.sites)
        record = ccwf.Round(
            contributors={site: trained for site, (trained, _, _, _) in replies.items() if trained},
            scores={site: scored for site, (_, scored, _, _) in replies.items() if scored},
            alone={site: choice for site, (_, _, choice, _) in replies.items()},
            best_mode=settings._direction() if settings.key_metric else None,
        )
        final = round == self.rounds[-1] or all(has_stopped for *_, has_stopped in replies.values())
        if settings.key_metric:
            self._check_key_metric(settings.key_metric, record, final)
        await self.commit(round, None, record, final=final)
        await self.send(self.sites, ("closed", round), None)

    def _check_key_metric(self, metric: str, record: ccwf.Round, final: bool) -> None:
        """Fail if no site knows the metric, which is likely a typo. At the end, name the sites without a best model."""
        found = {name for score in record.scores.values() if score.examples for name in score.metrics}
        is_known = metric in found or any(chosen_by for _, chosen_by in record.alone.values())
        if found and not is_known and self.settings.require_key_metric:
            raise ccwf.Error(f"no site reports the key_metric {metric!r}; evaluate returned {', '.join(sorted(found))}")
        for site, (_, chosen_by) in record.alone.items():
            if final and chosen_by is None:
                self.warn(f"no round had a finite {metric!r} on its own data, so its last model stands for it", site)


class Alone(ccwf.Training):
    """The workflow `alone`, and its arguments. Each site applies `key_metric`, `patience` and `stop_at` by itself."""

    client = AloneClient
    _trains_alone = True
    _min_sites = 1

    task_name_prefix: str = "alone"
    skip: bool = False
    """Run the job without this workflow. An override can so take the baseline out, as a secure job needs."""

    def _is_skipped(self) -> bool:
        return self.skip

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        if self.key_metric and not self.evaluate_rounds:
            yield "evaluate_rounds", "alone ranks its rounds by `evaluate`, so key_metric needs evaluate_rounds."
        if self.score_weights:
            yield "score_weights", "alone takes no score_weights, since each site ranks by its own scores."

    def needs(self) -> set[str]:
        return {"model", "train", "evaluate"} if self.key_metric else {"model", "train"}
