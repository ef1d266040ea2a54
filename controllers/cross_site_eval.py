"""Cross-site evaluation: every evaluator scores every site's own model, and the global ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

import ccwf

NOBODY = "@none"
SCORES_AT_ONCE = 16  # with the most and the longest metrics, so many fit a message
MAX_MATRIX = 400 * 2**20  # bytes; with the names of its sites and models, it is within the limit of a commit
Offer = dict[str, "ccwf.Model | str"]  # each model by name, or why it does not exist


class CrossSiteEvalClient(ccwf.ClientSideController):
    settings: CrossSiteEval

    async def run(self) -> None:
        evaluators = self._present(self.settings.evaluators)
        evaluatees = self._present(self.settings.evaluatees)
        leader = self.starting_site or self.sites[0]
        named = self.settings.global_model_client
        keeper = None if named == NOBODY else named if named in self.sites else leader

        offer: Offer = {}
        if self.site in evaluatees:
            offer[self.site] = await self.own_model() or f"{self.site} has trained no model in this job"
        if self.site == keeper:
            offer["last"] = await self.starting_model()
            if best := await self.best_model():
                offer["best"] = best
        await self.send(evaluators, "models", offer)

        if self.site in evaluators:
            offers: Offer = {}
            for owner in self.sites:
                own = (owner, "last", "best") if owner == keeper else (owner,)
                offers |= {name: model for name, model in (await self.receive("models", owner)).items() if name in own}
            names = [name for name in (*evaluatees, "last", "best") if name in offers]
            await self._score_all({name: offers.pop(name) for name in names}, leader, len(evaluators))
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
        import asyncio  # late, since `ccwf check` loads this module and would take a tenth longer

        if isinstance(model, str):
            return model
        limit = self.settings.eval_task_timeout
        try:
            async with asyncio.timeout(limit):
                return await self.evaluate(model, self.rounds[-1])
        except TimeoutError:
            raise ccwf.Error(f"scoring the model {name!r} took longer than eval_task_timeout ({limit:g} s)") from None

    def _present(self, named: list[str] | str | None) -> list[str]:
        return [] if named == NOBODY else [site for site in self.sites if not named or site in named]


def _check_size(score: object, count: int) -> None:
    """Fail at the first score, and not after all the work, if `count` like it would not fit a commit."""
    if (size := len(msgspec.msgpack.encode(score)) * count) > MAX_MATRIX:
        raise ccwf.Error(
            f"the {count:,} scores would take {size >> 20:,} MiB, and the limit is {MAX_MATRIX >> 20} MiB. "
            "Name fewer evaluators or evaluatees, or report fewer metrics"
        )


def _matrix(rows: dict[str, dict[str, ccwf.Score | str]]) -> ccwf.Evaluations:
    scores = {site: {name: v for name, v in row.items() if isinstance(v, ccwf.Score)} for site, row in rows.items()}
    absent = {name: reason for row in rows.values() for name, reason in row.items() if isinstance(reason, str)}
    if absent and not any(scores.values()):
        raise ccwf.Error(f"there is no model to evaluate: {'; '.join(absent.values())}")
    return ccwf.Evaluations(scores, absent)


class CrossSiteEval(ccwf.ServerSideController):
    client = CrossSiteEvalClient
    site_arguments = ("evaluators", "evaluatees", "global_model_client")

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

    def needs(self) -> set[str]:
        wanted = {"evaluate": None, "model": self.global_model_client, "own_model": self.evaluatees}
        return {need for need, role in wanted.items() if role != NOBODY}
