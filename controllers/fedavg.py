"""Federated averaging at the server, for federations that trust it with the model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from random import Random
from typing import Annotated, Any

from msgspec import Meta

import ccwf
from ccwf.training.ranking import Ranking

from .aggregating import Aggregating
from .strategies import make_strategy


class FedAvgClient(ccwf.ClientSideController):
    """The half of `fedavg` that runs at each site. It only answers the server's messages."""

    async def answer(self, task: str, content: Any) -> Any:
        if task == "model":
            return await self.starting_model()
        model, round = content
        if task == "train":
            return await self.train(model, round)
        return await self.evaluate(model, round)


class FedAvg(Aggregating):
    """The workflow `fedavg`: its arguments, and in `sub_flow` its algorithm, which runs at the server."""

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
        ranking = Ranking(self, saved.get("standing"), grid.warn)
        strategy = make_strategy(self.strategy)
        strategy_state = saved.get("strategy")
        model = grid.checkpoint.model if grid.checkpoint else None
        if model is None:
            [model] = (await _ask(grid, [grid.starting_site or grid.sites[0]], "model", None)).values()

        # The same panel of sites scores every round, also after a recovery, so that rounds can be compared.
        panel = saved.get("panel")
        if panel is None and self.fraction_evaluate < 1:
            panel = _sample(grid.sites, _share(self.fraction_evaluate, grid.sites), grid.random("evaluate"))
        on_panel = set(grid.sites if panel is None else panel)
        scorers = [site for site in grid.sites if site in on_panel] if self.evaluate_rounds else []

        for round in grid.rounds:
            count = self.sites_per_round or _share(self.fraction_train, grid.sites)
            trainers = _sample(grid.sites, count, grid.random("train", round))
            updates = await _ask(grid, trainers, "train", (model, round))
            sampled = len(updates) < len(grid.sites)
            contributors = {site: update.score for site, update in updates.items()}
            if not sampled or self._has_weight(contributors):  # a sample with no examples leaves the model as it is
                model, contributors, strategy_state = await grid.aggregate(
                    updates,
                    model,
                    strategy=strategy,
                    state=strategy_state,
                    clip_norm=self.clip_norm,
                    site_weights=self.site_weights,
                )
            del updates  # so that the trainers can free them

            replies = await _ask(grid, scorers, "evaluate", (model, round))
            scores = {site: score for site, score in replies.items() if score is not None}
            if not scores:  # the job has no `evaluate`, so there is no need to ask again
                scorers = []

            # A site adds up the histograms of any AUC, since the server must not see them.
            contributors = await grid.pool(contributors)
            scores = await grid.pool(scores)

            record = ccwf.Round(contributors=contributors, scores=scores, aggregator="server")
            record = ranking.rank(round, record, sampled=sampled and not scores)
            saved = {"standing": ranking.state, "strategy": strategy_state, "panel": panel}
            await grid.commit(round, model, record, state=saved, final=ranking.is_final(round))


async def _ask(grid: ccwf.Grid, sites: Sequence[str], task: str, content: Any) -> dict[str, Any]:
    """Send `sites` the same message, and return their answers by site. An error at any site is raised here."""
    replies = await grid.send_and_receive([ccwf.Message(site, task, content) for site in sites], check=True)
    return {reply.site: reply.content for reply in replies}


def _share(fraction: float, sites: Sequence[str]) -> int:
    """How many of `sites` make up `fraction`. Any fraction above 0 is at least one site."""
    return max(round(fraction * len(sites)), 1) if fraction else 0


def _sample(sites: Sequence[str], count: int, random: Random) -> list[str]:
    """Draw `count` of `sites`, and keep them in their order."""
    return [sites[index] for index in sorted(random.sample(range(len(sites)), min(count, len(sites))))]
