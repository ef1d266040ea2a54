"""The steps of a workflow that differ in a secure job: its first model, training, scoring, averaging and the commit."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import Error, ProtocolError
from ...execution.calls import Outcome
from ...protocol.messages import CheckpointRef
from ...protocol.plan import Plan
from ...storage.sum_journal import AgreementEntry, Slot
from ...tensors.frozen.content_digest import content_digest
from ...tensors.model import Model, source_of
from ...tensors.packed import Packed, Source
from ...workflow.controller_base import AggregationRequest
from ...workflow.records import Score, Update
from ..activity import ActivityTracker
from ..aggregation import Aggregated
from ..messenger import Messenger
from ..shards.shared_round import RoundServices, converted
from ..sums.outbox import Outbox, UpdateStamp
from ..sums.slots import hash_of
from ..sums.summer import Summer
from ..task_runner import TaskRunner
from ..task_state import TaskPosition
from .agreement import Agreement
from .masked_round import MaskedRound
from .masked_summing import MaskedSumming
from .stored_updates import NO_UPDATE, StoredUpdates, TrainedUpdate

_PROPOSAL = "model to commit"  # a topic


class SecureSteps:
    """One site's secure training, for the length of one view.

    It tells the `Summer` of each model that the site works with, by the digest of its bytes. So the pads depend on
    what the site was really given, however that came.
    """

    def __init__(
        self,
        plan: Plan,
        view: int,
        floor: int,
        *,
        messenger: Messenger,
        tracker: ActivityTracker,
        tasks: TaskRunner,
        outbox: Outbox,
        summer: Summer,
    ) -> None:
        """`floor` is the fewest sites with data among which this site's policy lets its update be summed."""
        self._plan = plan
        self._view = view
        self._floor = floor
        self._messenger = messenger
        self._tasks = tasks
        self._offload = tasks.offload
        self._outbox = outbox
        self._summer = summer
        self._agreement = Agreement(messenger, tracker, plan.participants, "model")
        self._commit_agreement = Agreement(messenger, tracker, plan.participants, "commit")
        self._latest_average: tuple[int, bytes] | None = None  # its round and digest
        self._updates = StoredUpdates(tasks, outbox)
        self._trained: TrainedUpdate | None = None  # the latest, until it is averaged
        self._times_scored: Counter[str] = Counter()

    async def first_model(self, built: Source) -> Packed:
        """Return the model that this site first built for the workflow, so that its first round can be repeated."""
        plan = self._plan
        first: Packed = await self._offload(self._outbox.first_model, plan.index, plan.start_round, await built.load())
        return first

    async def compare_starting_models(self, model: Model) -> None:
        """Fail unless all sites have this model. One that a single site is given could spoil its `ctx.state`."""
        digest = await self._offload(content_digest, await self._messenger.load(model))
        cause = "A site has sent different models to different sites"
        await self._agreement.compare([digest], "the starting model", cause)

    async def note_model(self, given: Model | Mapping[str, Any], loaded: Packed, round: int) -> bytes:
        """Bind the round's sums to a model, and return its digest. The site's own update stands for its base."""
        if isinstance(given, Model) and (base := self._updates.bases.get(source_of(given))):
            return base
        return await self._summer.note_model(loaded, round)

    async def train(self, given: Model | Mapping[str, Any], loaded: Packed, position: TaskPosition) -> Outcome:
        self._trained = None
        base = await self.note_model(given, loaded, position.round)
        self._trained = await self._updates.train(loaded, base, position)
        return self._trained.outcome

    async def first_score(self, score: Score, digest: bytes, results: Iterable[CheckpointRef], round: int) -> Score:
        """Return what this site first found for the model, if that is one of the `results` of an earlier workflow.

        A reopening runs this workflow again, and `best` may have stayed. Two totals of one model would differ by just
        what has changed in a site's data.
        """
        commit = await self._offload(self._outbox.commit_of, digest, results) if self._plan.index else None
        if commit is None:
            return score
        name = commit.file_name(f"score-{self._plan.index}-{round}")
        self._times_scored[name] += 1
        first: Score = await self._offload(self._outbox.first_score, f"{name}-{self._times_scored[name]}", score)
        return first

    async def average(
        self, request: AggregationRequest, owners: Sequence[str], services: RoundServices, round: int
    ) -> Aggregated:
        """Do this site's part of a secure round, and return once it has noted that all sites have the same result."""
        if request.model is None or request.site_weights:
            raise Error("in a secure job aggregate_in_shards needs the round's model, and takes no site_weights")
        digest = await self._summer.note_model(await services.load(request.model), round)
        if request.state is not None:
            await self._summer.note_model(await source_of(request.state).load(), round)
        trained = self._take_trained(request.updates.get(self._messenger.site), digest, round)

        async def store(first: Slot) -> UpdateStamp:
            return NO_UPDATE if trained is None else await self._updates.store(trained, first)

        cohort = self._plan.participants
        summing = MaskedSumming(
            self._summer, round, cohort=cohort, floor=self._floor, clip_norm=request.clip_norm, store=store
        )
        result = await MaskedRound(request, owners, cohort, services, summing, self._agreement).run()
        agreed = AgreementEntry(self._view, round, await self._summer.note_model(result.model, round))
        await self._offload(self._outbox.note_agreement, agreed)
        await self._agreement.confirm(owners[0])
        if self._messenger.site == owners[0]:  # which alone knows that all have noted it
            self._latest_average = (round, agreed.model)
        return result

    async def agree_on_commit(self, model: Packed, round: int) -> None:
        """Have all sites note the model that this one is about to commit, unless it is their average of the round."""
        digest = await self._offload(content_digest, model)
        if (round, digest) != self._latest_average:
            others = [site for site in self._plan.participants if site != self._messenger.site]
            await self._messenger.send(others, _PROPOSAL, (round, digest), "a digest")
            await self._agree_on_proposal(self._messenger.site, round, digest)

    async def answer_proposals(self) -> None:
        """Do this site's part whenever another calls `agree_on_commit`, until cancelled."""
        while True:
            sender, proposal = await self._messenger.take(_PROPOSAL, None)
            if sender in self._plan.members:
                await self._agree_on_proposal(sender, *converted(proposal, tuple[int, bytes]))

    async def _agree_on_proposal(self, sender: str, round: int, digest: bytes) -> None:
        if round - self._plan.start_round not in range(self._plan.num_rounds):
            raise ProtocolError(f"{sender} is about to commit a round that the workflow does not have")
        cause = f"{sender} has named different models to different sites"
        await self._commit_agreement.compare([hash_of(round, digest)], "the model to commit", cause)
        await self._offload(self._outbox.note_agreement, AgreementEntry(self._view, round, digest))
        await self._commit_agreement.confirm(sender)

    def _take_trained(self, update: Update | None, base: bytes, round: int) -> TrainedUpdate | None:
        """The training that gave `update`. Only such an update can be stored, and sent again in a repeated round."""
        trained = self._trained
        self._trained = None
        if update is None:
            return None
        if trained is None or (trained.base, trained.key.round) != (base, round) or not trained.gave(update):
            raise Error(
                "in a secure job aggregate_in_shards takes the update that `train` has last returned, unchanged, and "
                "the model that it was trained from"
            )
        return trained
