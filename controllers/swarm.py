"""Swarm learning: all trainers train, and the sites average their updates, each a part or in turns.

`begin`, `lead` and `follow`, which send a model to all sites, score it and commit it, come from `ccwf.TrainingClient`.
This uses private forms of them too, to share a round's work and to leave stragglers behind.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, Literal

import ccwf
from ccwf.training.client import meanwhile

from .aggregating import Aggregating
from .strategies import computes_alike_everywhere, make_strategy, needs_each_update

FROZEN_AFTER = 1.0  # seconds that the aggregator waits for a site to announce the round, if it may leave sites behind
LARGE_MODEL = 2**20  # bytes above which `shards: auto` shares the averaging. That takes messages between all sites


class SwarmClient(ccwf.TrainingClient):
    """The half of swarm learning that runs at each site. The algorithm is in `_run_shared_round` or `_run_round`."""

    settings: Swarm

    async def run(self) -> None:
        trainers = self._live_among(self.settings.train_clients, "train_clients")
        aggregators = self._live_among(self.settings.aggr_clients, "aggr_clients")
        await self._begin_with_first_model(spread=self.settings._may_share)
        shards = self._count_shards(self.model, len(aggregators))
        self._replicated = shards > 1 or self.settings._in_integers
        for round in self.rounds:
            if self._replicated:
                owners = [aggregators[(round + turn) % len(aggregators)] for turn in range(shards)]
                await self._run_shared_round(round, trainers, owners)
            else:
                await self._run_round(round, trainers, aggregators)

    def _count_shards(self, model: ccwf.Model, aggregators: int) -> int:
        """How many of the live aggregators share each round's averaging."""
        shards = self.settings.shards
        if not self.settings._may_share:
            return 1
        if shards == "auto" and model.nbytes <= LARGE_MODEL and not self.settings._in_integers:
            return 1
        return min(shards, aggregators) if isinstance(shards, int) else aggregators

    async def _run_shared_round(self, round: int, trainers: list[str], owners: list[str]) -> None:
        """Train on `self.model`, and replace it with the average, of which each of the `owners` makes a part."""
        settings = self.settings
        update = await self._train_in_time(self.model, round) if self.site in trainers else None
        if not settings._needs_old_model:
            del self.model  # so that the average can have its memory
        self.model, contributors, self.state["strategy"] = await self.aggregate_in_shards(
            update,
            owners,
            self._model_if_held,
            strategy=make_strategy(settings.strategy),
            state=self.state.get("strategy"),
            clip_norm=settings.clip_norm,
            site_weights=settings.site_weights,
            bits=settings.bits,
        )
        del update

        # Every site has the new model now. The first owner ranks it by their scores, and commits it.
        if self.site == owners[0]:
            await self.lead(round, ccwf.Round(contributors=contributors))
        else:
            await self.follow(round, owners[0])

    async def _train_in_time(self, model: ccwf.Model, round: int) -> ccwf.Update:
        """Train for a shared round. That cannot close without this site, so missing `learn_task_timeout` fails it."""
        import asyncio  # late, since `ccwf check` loads this module and would take a tenth longer

        limit = self.settings.learn_task_timeout
        try:
            async with asyncio.timeout(limit):
                return await self.train(model, round)
        except TimeoutError:
            raise ccwf.Error(f"training took longer than learn_task_timeout ({limit:g} s)") from None

    async def _run_round(self, round: int, trainers: list[str], aggregators: list[str]) -> None:
        """Train on `self.model`, and replace it with the average of all trainers' updates, which one site makes."""
        settings = self.settings
        aggregator = aggregators[round % len(aggregators)]
        if self._leaves_stragglers:  # announce the round, so that `_frozen_sites` does not list this site
            await self.send(aggregator, ("awake", round), None)

        # Every trainer trains, and sends its update to the aggregator.
        async def train_and_send(model: ccwf.Model | None) -> None:
            if self.site in trainers and model is not None:  # a site that was found frozen has been sent no model
                update = await self.train(model, round)
                await self.send(aggregator, ("update", round), update)

        # Training runs beside the rest of the round, so that a site that is too slow can go on to the next round.
        async with meanwhile(train_and_send(self._model_if_held)):
            # Every site but the aggregator now waits for the new model, and scores it.
            if self.site != aggregator:
                await self.follow(round, aggregator)
                return

            # The aggregator collects the updates...
            if not (settings._needs_old_model or self._leaves_stragglers):
                del self.model  # so that its memory is freed as soon as training ends
            updates: dict[str, ccwf.Update] = await self._gather_round_replies(("update", round), trainers)
            late = [site for site in trainers if site not in updates]
            self._check_enough_updates(len(updates), late)

            # ...averages them, unless stragglers have left it none with any weight...
            contributors = {site: update.score for site, update in updates.items()}
            if not late or settings._has_weight(contributors):
                if not settings._needs_old_model:
                    del self.model  # it was kept only to fall back on, and the average can have its memory
                self.model, contributors, self.state["strategy"] = await self.aggregate(
                    updates,
                    self._model_if_held,
                    strategy=make_strategy(settings.strategy),
                    state=self.state.get("strategy"),
                    clip_norm=settings.clip_norm,
                    site_weights=settings.site_weights,
                )
            del updates  # so that the trainers can free them

            # ...and sends the new model to all sites, ranks it by their scores, and commits it.
            absent = dict.fromkeys(late, "its update had not come when the round closed")
            record = ccwf.Round(contributors=contributors, aggregator=self.site, absent=absent)
            frozen = await self._frozen_sites(round, next_aggregator=aggregators[(round + 1) % len(aggregators)])
            await self._lead_with_record(round, record, frozen=frozen)

    def _live_among(self, named: list[str] | None, argument: str) -> list[str]:
        """The live sites that `argument` names, or all live sites if it names none."""
        live = [site for site in self.sites if not named or site in named]
        if not live:
            raise ccwf.Error(f"none of the {argument} is left")
        return live

    async def _gather_round_replies(self, topic: Any, senders: list[str]) -> dict[str, Any]:
        """Gather the round's updates, or in `lead` its scores. By default this waits for every sender."""
        return await self.gather(
            topic,
            senders,
            enough=self.settings.min_responses_required,
            grace=self.settings.wait_time_after_min_resps_received,
            timeout=self.settings.learn_task_timeout,
        )

    # The rest matters only with `min_responses_required` or `learn_task_timeout`, which leave stragglers behind.

    @property
    def _leaves_stragglers(self) -> bool:
        """Whether a round may close without having heard from every live site."""
        settings = self.settings
        if settings.learn_task_timeout is not None:
            return True
        if settings.min_responses_required is None:
            return False
        return settings.min_responses_required < len(self.sites) or settings.train_clients is not None

    def _check_enough_updates(self, received: int, late: list[str]) -> None:
        """Fail, or warn if `require_responses` is off, when the round has timed out with too few updates."""
        if not late or received >= (self.settings.min_responses_required or 1):
            return
        if self.settings.require_responses:
            raise ccwf.Error(f"too few updates came within learn_task_timeout; none from {', '.join(late)}")
        for site in late:
            self.warn("its update missed learn_task_timeout, and a round closed with too few", site)

    async def _frozen_sites(self, round: int, next_aggregator: str) -> Collection[str]:
        """Return the sites that did not announce this round within FROZEN_AFTER: their process is stuck, not just slow.

        They are sent no model, since this site would hold it in memory until they fetched it. The next aggregator is
        never among them, because the next round has to wait for it anyway.
        """
        if not self._leaves_stragglers:
            return ()
        awake = await self.gather(("awake", round), self.sites, timeout=FROZEN_AFTER)
        return [site for site in self.sites if site not in awake and site != next_aggregator]


class Swarm(Aggregating):
    """The workflow `swarm`, and its arguments."""

    client = SwarmClient
    site_arguments = ("aggr_clients", "train_clients", "score_weights", "site_weights")
    _contributors_argument = "train_clients"

    task_name_prefix: str = "swarm"
    aggr_clients: list[str] | None = None
    train_clients: list[str] | None = None
    shards: int | Literal["all", "auto"] = "auto"
    """How many of the `aggr_clients` share a round's averaging."""
    bits: Literal[8, 16, 32] | None = None
    """The width of the integers as which changes travel, in both directions."""
    min_responses_required: int | None = None
    wait_time_after_min_resps_received: float = 10
    learn_task_timeout: float | None = None
    require_responses: bool = True
    """Whether too few updates within `learn_task_timeout` fail the job, or close the round."""

    @property
    def _in_integers(self) -> bool:
        """Whether changes are summed as integers. Every site then makes each round's model, even with one owner."""
        return self.bits is not None or self.secure

    @property
    def _needs_old_model(self) -> bool:
        """Whether averaging uses the model that the round started from: for the changes, to clip or to step from."""
        return self._in_integers or self.clip_norm is not None or make_strategy(self.strategy) is not None

    @property
    def _straggler_arguments(self) -> list[str]:
        """The arguments that let a round close without a slow site. A shared round has to wait for every site."""
        if self.secure:  # all of whose rounds are shared
            return []
        return [name for name in ("min_responses_required", "learn_task_timeout") if getattr(self, name) is not None]

    @property
    def leaves_stragglers(self) -> bool:
        return bool(self._straggler_arguments)

    @property
    def _may_share(self) -> bool:
        """Whether the sites share the averaging, if the model is large."""
        if self._in_integers:
            return True
        if self.shards == "auto":
            # A tolerant round is averaged again without a refused update. Every site could compare the two averages,
            # and so learn of that update what only the `aggr_clients` may.
            if self.min_clients and self.aggr_clients:
                return False
            return not self._straggler_arguments and computes_alike_everywhere(make_strategy(self.strategy))
        return self.shards != 1

    def _unfit_for_integers(self) -> Iterable[str]:
        for argument in self._straggler_arguments:
            yield f"{argument}, since every site needs each round's sum to make the model. Remove one of the two"
        if needs_each_update(self.strategy):
            yield "this strategy, which needs each site's update: integers give only their sum. Remove one of the two"

    def _unfit_for_sites(self, participants: int) -> Iterable[tuple[str, str]]:
        trainers = len(self.train_clients) if self.train_clients else participants
        if self.secure and self.min_responses_required and self.min_responses_required < trainers:
            fault = f"a secure job cannot have min_responses_required below its {trainers:,} sites that train"
            why = "since a round without a slow site, beside one with it, shows that site's update"
            yield "min_responses_required", f"{fault}, {why}. Set it to null: each round then waits for every site."
        if self.bits is not None and trainers > (most := 2 ** (self.bits - 2)):
            why = "since their rounding would leave too few values for the changes"
            yield "bits", f"bits: {self.bits} allows at most {most:,} sites that train, not {trainers:,}, {why}."

    def foresee(self) -> Iterable[tuple[str, str]]:
        yield from super().foresee()
        if self.secure and self.learn_task_timeout is not None:
            yield "learn_task_timeout", "a secure job leaves no site out, so one that misses this limit fails the job."

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        if isinstance(self.shards, int) and self.shards < 1:
            yield "shards", f"shards must be at least 1, `all` or `auto`, not {self.shards}."
        elif self.shards not in (1, "auto") and self._straggler_arguments:
            advice = "since a shared round waits for every site. Remove one of the two"
            yield "shards", f"shards cannot be {self.shards} with {self._straggler_arguments[0]}, {advice}."
        if self.bits is not None and not self.secure:  # a secure job is refused the same, with its own reasons
            yield from (("bits", f"bits cannot be used with {fault}.") for fault in self._unfit_for_integers())
        for argument in ("min_responses_required", "learn_task_timeout"):
            if (value := getattr(self, argument)) is not None and value <= 0:
                yield argument, f"{argument} must be more than 0, not {value:g}."
        if self.wait_time_after_min_resps_received < 0:
            yield "wait_time_after_min_resps_received", "wait_time_after_min_resps_received cannot be negative."
