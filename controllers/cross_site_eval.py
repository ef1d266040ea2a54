"""Cross-site evaluation: every evaluator scores every site's own model, and the global ones.

After `alone`, they also score each evaluatee's model trained alone. Any other site scores its own, which stays there.

In a secure job they score only the global ones, and only the totals are known.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

import ccwf

NOBODY = "@none"
SCORES_AT_ONCE = 3  # so many scores fit into a message, even with the most metrics and the largest histograms
MAX_MATRIX = 400 * 2**20  # bytes of scores. It leaves room in a commit for the names of the sites and models
Offer = dict[str, "ccwf.Model | str"]  # each model by name, or why it does not exist


class CrossSiteEvalClient(ccwf.ClientSideController):
    """The half of cross-site evaluation that runs at each site."""

    settings: CrossSiteEval

    async def run(self) -> None:
        await (self._run_with_totals() if self.settings.secure else self._run_with_matrix())

    async def _run_with_totals(self) -> None:
        """Every site gets `last` and `best`, scores them, and sums its scores with those of the others."""
        round = self.rounds[-1]
        scores = {"last": await self._evaluate("last", await self.starting_model(shared=True))}
        if best := await self.best_model():
            scores["best"] = await self._evaluate("best", best)
        totals = await self.sum_scores("models", scores, round)
        if self.site == (self.starting_site or self.sites[0]):
            record = ccwf.Evaluations(totals={name: total for name, total in totals.items() if total})
            await self.commit(round, None, record, final=True)

    async def _run_with_matrix(self) -> None:
        evaluators = self._live_among(self.settings.evaluators)
        evaluatees = self._live_among(self.settings.evaluatees)
        leader = self.starting_site or self.sites[0]
        global_model_site = self._global_model_site(leader)

        # Every site offers its models to the evaluators. A model stays here until an evaluator fetches it.
        offer: Offer = {}
        alone = await self._alone_model() if self.site in (*evaluatees, *evaluators) else None
        if self.site in evaluatees:
            if alone:
                offer[_alone(self.site)] = alone
            if (own := await self.own_model()) or not alone:
                offer[self.site] = own or f"{self.site} has trained no model in this job"
        if self.site == global_model_site:
            offer["last"] = await self.starting_model()
            if best := await self.best_model():
                offer["best"] = best
        owners = [site for site in self.sites if site in evaluatees or site == global_model_site]
        if self.site in owners:
            await self.send(evaluators, "models", offer)

        # Every evaluator scores each model, and accepts a name only from the site that may offer it.
        if self.site in evaluators:
            offers: Offer = {}
            for owner in owners:
                its = (owner, _alone(owner), *(("last", "best") if owner == global_model_site else ()))
                offers |= {name: model for name, model in (await self.receive("models", owner)).items() if name in its}
            if alone:  # this very object, and not the one that was sent, is scored with the state that belongs to it
                offers[_alone(self.site)] = alone
            names = [name for name in (*map(_alone, self.sites), *evaluatees, "last", "best") if name in offers]
            await self._score_all({name: offers.pop(name) for name in names}, leader, len(evaluators))

        # The leader puts the evaluators' rows together, and commits the matrix.
        if self.site == leader:
            rows = {site: await self._receive_row(site) for site in evaluators}
            await self.commit(self.rounds[-1], None, _matrix(rows), final=True)

    async def _score_all(self, models: Offer, leader: str, evaluators: int) -> None:
        """Send the leader this site's row of scores, in parts that each fit a message. An empty part ends it."""
        names = list(models)
        for start in range(0, len(names), SCORES_AT_ONCE):
            part = {}
            for name in names[start : start + SCORES_AT_ONCE]:
                # Each model is fetched when its turn comes and dropped after it, so only one is in memory.
                part[name] = await self._score(name, models.pop(name))
                if not start:
                    _check_size(part[name], len(names) * evaluators)
            await self.send(leader, "scores", part)
        await self.send(leader, "scores", {})

    async def _receive_row(self, site: str) -> dict[str, ccwf.Score | str]:
        row: dict[str, ccwf.Score | str] = {}
        while part := await self.receive("scores", site):
            row |= part
        return row

    async def _score(self, name: str, model: ccwf.Model | str) -> ccwf.Score | str | None:
        return model if isinstance(model, str) else await self._evaluate(name, model)

    async def _evaluate(self, name: str, model: ccwf.Model) -> ccwf.Score | None:
        import asyncio  # late, since `ccwf check` loads this module and would take a tenth longer

        limit = self.settings.eval_task_timeout
        try:
            async with asyncio.timeout(limit):
                return await self.evaluate(model, self.rounds[-1])
        except TimeoutError:
            raise ccwf.Error(f"scoring the model {name!r} took longer than eval_task_timeout ({limit:g} s)") from None

    def _global_model_site(self, leader: str) -> str | None:
        """The site that offers the `last` and `best` models: `global_model_client` if it is live, or else `leader`."""
        named = self.settings.global_model_client
        if named == NOBODY:
            return None
        return named if named in self.sites else leader

    def _live_among(self, named: list[str] | str | None) -> list[str]:
        """The live sites that an argument names. If it is not set, that is all of them."""
        return [] if named == NOBODY else [site for site in self.sites if not named or site in named]


def _alone(site: str) -> str:
    """The name of the model that the site has trained alone. No site has such a name, since it holds a space."""
    return f"{site} alone"


def _check_size(score: object, count: int) -> None:
    """Fail at the first score, and not after all the work, if `count` scores of its size would not fit a commit."""
    if (size := len(msgspec.msgpack.encode(score)) * count) > MAX_MATRIX:
        raise ccwf.Error(
            f"the {count:,} scores would take {size >> 20:,} MiB, and the limit is {MAX_MATRIX >> 20} MiB. "
            "Name fewer evaluators or evaluatees, or report fewer metrics"
        )


def _matrix(rows: dict[str, dict[str, ccwf.Score | str]]) -> ccwf.Evaluations:
    """Split the evaluators' rows into their scores and the reasons why models are missing."""
    scores = {site: {name: v for name, v in row.items() if isinstance(v, ccwf.Score)} for site, row in rows.items()}
    absent = {name: reason for row in rows.values() for name, reason in row.items() if isinstance(reason, str)}
    if absent and not any(scores.values()):
        raise ccwf.Error(f"there is no model to evaluate: {'; '.join(absent.values())}")
    return ccwf.Evaluations(scores, absent)


class CrossSiteEval(ccwf.ServerSideController):
    """The workflow `cross_site_eval`, and its arguments."""

    client = CrossSiteEvalClient
    site_arguments = ("evaluators", "evaluatees", "global_model_client")
    _min_sites = 1
    _contributors_argument = "evaluators"

    task_name_prefix: str = "cross_site_eval"
    evaluators: list[str] | Literal["@none"] | None = None
    evaluatees: list[str] | Literal["@none"] | None = None
    global_model_client: str | None = None
    eval_task_timeout: float | None = None

    def check(self) -> Iterable[tuple[str, str]]:
        if self.evaluatees == self.global_model_client == NOBODY:
            yield "evaluatees", f"evaluatees and global_model_client are both {NOBODY}, so there is no model to score."
        if self.eval_task_timeout is not None and self.eval_task_timeout <= 0:
            yield "eval_task_timeout", f"eval_task_timeout must be more than 0, not {self.eval_task_timeout:g}."
        if self.num_rounds != 1:
            yield "num_rounds", f"cross_site_eval has one round, not {self.num_rounds}."

    def _unfit_for_secure(self) -> Iterable[tuple[str, str]]:
        if self.evaluatees and self.evaluatees != NOBODY:
            why = "since a site's own model shows its update"
            yield "evaluatees", f'evaluatees, {why}. Remove it or set it to "{NOBODY}": last and best are still scored'
        if self.global_model_client == NOBODY:
            yield "global_model_client", f"global_model_client: {NOBODY}, since it can score only last and best"

    def needs(self) -> set[str]:
        needs = {"evaluate"}
        if self.global_model_client != NOBODY:
            needs.add("model")
        if self.evaluatees != NOBODY and not self.secure:
            needs.add("own_model")
        return needs
