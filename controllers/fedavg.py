"""Federated averaging at the server, for federations that trust it with the model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from random import Random
from typing import Annotated, Any

from msgspec import Meta

import ccwf

from .ranking import Ranking
from .strategies import make_strategy
from .training_base import Aggregating


class FedAvgClient(ccwf.ClientSideController):
    async def answer(self, task: str, content: Any) -> Any:
        if task == "model":
            return await self.starting_model()
        return await (self.train if task == "train" else self.evaluate)(*content)


class FedAvg(Aggregating):
    client = FedAvgClient
    aggregates_on_server = True

    task_name_prefix: str = "fedavg"
    fraction_train: Annotated[float, Meta(gt=0, le=1)] = 1
    sites_per_round: Annotated[int, Meta(ge=1)] | None = None
    fraction_evaluate: Annotated[float, Meta(ge=0, le=1)] = 1

    def foresee(self) -> Iterable[tuple[str, str]]:
        yield from super().foresee()
        if self.key_metric and not self.fraction_evaluate:
            yield "fraction_evaluate", "no site will evaluate, so only metrics with `scores_input` can choose `best`."

    async def sub_flow(self, grid: ccwf.Grid) -> None:
        saved = grid.checkpoint.state if grid.checkpoint else {}
        judge = Ranking(self, saved.get("standing"), grid.warn)
        strategy = make_strategy(self.strategy)
        state = saved.get("strategy")
        model = grid.checkpoint.model if grid.checkpoint else None
        if model is None:
            [model] = (await _ask(grid, [grid.starting_site or grid.sites[0]], "model", None)).values()
        # The same sites score every round, also after one is lost, or the rounds' scores could not be compared.
        panel = saved.get("panel")
        if panel is None and self.fraction_evaluate < 1:
            panel = _sample(grid.sites, _share(self.fraction_evaluate, grid.sites), grid.random("evaluate"))
        scorers = grid.sites if panel is None else list(filter(set(panel).__contains__, grid.sites))
        scorers = scorers if self.evaluate_rounds else []
        for round in grid.rounds:
            count = self.sites_per_round or _share(self.fraction_train, grid.sites)
            updates = await _ask(grid, _sample(grid.sites, count, grid.random("train", round)), "train", (model, round))
            sampled = len(updates) < len(grid.sites)
            contributors = {site: update.score for site, update in updates.items()}
            if not sampled or self.has_weight(contributors):  # a draw of empty sites leaves the model as it is
                model, contributors, state = await grid.aggregate(
                    updates,
                    model,
                    strategy=strategy,
                    state=state,
                    clip_norm=self.clip_norm,
                    site_weights=self.site_weights,
                )
            del updates
            scores = {site: s for site, s in (await _ask(grid, scorers, "evaluate", (model, round))).items() if s}
            scorers = scorers if scores else []  # the job has no `evaluate`
            record = ccwf.Round(contributors=contributors, scores=scores, aggregator="server")
            record = judge.rank(round, record, list(contributors), sampled=sampled and not scores)
            saved = {"standing": judge.state, "strategy": state, "panel": panel}
            await grid.commit(round, model, record, state=saved, final=judge.is_final(round))


async def _ask(grid: ccwf.Grid, sites: Sequence[str], task: str, content: Any) -> dict[str, Any]:
    replies = await grid.send_and_receive([ccwf.Message(site, task, content) for site in sites], check=True)
    return {reply.site: reply.content for reply in replies}


def _share(fraction: float, sites: Sequence[str]) -> int:
    return max(round(fraction * len(sites)), 1) if fraction else 0


def _sample(sites: Sequence[str], count: int, random: Random) -> list[str]:
    return [sites[index] for index in sorted(random.sample(range(len(sites)), min(count, len(sites))))]
