"""From `--from JOB[:best]` to the model that a new job's order names."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from ..errors import ConfigError, Error, JobStateError, NotAuthorized, ProtocolError, Unreachable, listing
from ..job.spec import JobSpec
from ..protocol.cohorts import masked_contributors
from ..protocol.order import StartingModel
from ..protocol.requests import GetModels, ModelOffer, OpenModel
from ..protocol.results import LAST, split_model_name
from ..storage.model_download import ModelReader
from ..storage.receipts import Receipt
from ..storage.starting_files import NEEDS_LOCAL, is_receipt_of, stand_in_receipt
from . import jobs, simulation_guard
from .connection import Connection
from .signed import SignedJob, look_up, require_source

SITES_AT_ONCE = 8  # that are asked to keep the model
ATTEMPTS = 3  # to catch the model of a job that goes on meanwhile


@dataclass
class _HolderAnswers:
    """What the result sites of a job have said when they were asked to keep its model."""

    receipts: dict[str, Receipt] = field(default_factory=dict)
    away: list[str] = field(default_factory=list)
    faults: dict[str, Error] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceJob:
    """The job that a new one is to start from, and the name of its model."""

    job: SignedJob
    name: str

    @classmethod
    def find(cls, connection: Connection, text: str, *, simulated: bool) -> "SourceJob":
        """`simulated` says whether the new job's sites are."""
        prefix, name = split_model_name(text)
        if ":" in prefix:
            raise ConfigError(f"a job has the models 'last' and 'best', not {prefix.partition(':')[2]!r}.")
        job = look_up(connection, prefix)
        if job.order.simulated != simulated:
            kinds = ("simulated", "real") if job.order.simulated else ("real", "simulated")
            raise ConfigError(f"job {job.order.job} ran on {kinds[0]} sites, so {kinds[1]} ones cannot start from it.")
        return cls(job, name)

    def unpinned(self) -> StartingModel:
        """As much of the starting model as the job's order tells."""
        order = self.job.order
        return StartingModel(job=order.job, name=self.name, contributors=masked_contributors(order))

    def pin(self, connection: Connection, spec: JobSpec, sites: Sequence[str]) -> StartingModel:
        """Have the result sites keep the model as it is now, and say which it is. `spec` and `sites` are the new job's.

        If none of them is connected, the server's account of the model is signed, and the new job's sites check it.
        """
        for _ in range(ATTEMPTS - 1):
            try:
                return self._pin(connection, spec, sites)
            except (ConfigError, NotAuthorized, Unreachable):
                raise
            except Error:
                if self.job.info.status.finished:
                    raise
        return self._pin(connection, spec, sites)

    def _pin(self, connection: Connection, spec: JobSpec, sites: Sequence[str]) -> StartingModel:
        offer = self._offer(connection)
        sha256 = offer.file.sha256  # which the server has only for a model of release 0.1.0
        start = structs.replace(
            self.unpinned(),
            round=offer.file.round,
            digest=stand_in_receipt(sha256).digest if sha256 else offer.file.digest,
            checkpoint=offer.checkpoint and structs.astuple(offer.checkpoint),
        )
        answers = self._ask_result_sites(connection, offer, start)
        if not answers.receipts and not answers.away:
            refused = all(isinstance(fault, NotAuthorized) for fault in answers.faults.values())
            raise (NotAuthorized if refused else Error)(f"cannot start from {start.in_words()}: {_reasons(answers)}.")
        if len({receipt.digest for receipt in answers.receipts.values()}) > 1:
            raise Error(f"{listing(list(answers.receipts))} do not agree on {start.in_words()}.")
        holders = offer.file.sites if self.job.order.simulated else (*answers.receipts, *answers.away)
        start = structs.replace(start, holders=tuple(sorted(holders)))
        if (receipt := next(iter(answers.receipts.values()), None)) is None:
            return start
        if receipt.shared_only:
            _require_local_tensors(start, answers, spec, sites)
        return structs.replace(start, digest=receipt.digest)

    def _offer(self, connection: Connection) -> ModelOffer:
        job = self.job.order.job
        offers: dict[str, ModelOffer] = connection.ask(GetModels(job))
        if self.name in offers and self.job.has_models:
            return offers[self.name]
        if LAST in offers and self.job.has_models:
            raise JobStateError(f"job {job} has no {self.name} model: it has no key_metric, or no score for it yet.")
        raise JobStateError(f"job {job} has no model to start from. It is {self.job.info.status}.")

    def _ask_result_sites(self, connection: Connection, offer: ModelOffer, start: StartingModel) -> _HolderAnswers:
        order = self.job.order
        answers = _HolderAnswers()
        sites = []
        for site in offer.file.sites[:1] if order.simulated else offer.file.sites:  # the server keeps it for all
            try:
                require_source(connection, self.job, site)
                sites.append(site)
            except Error as error:
                answers.faults[site] = error

        async def ask(site: str, turn: asyncio.Semaphore) -> None:
            reader = ModelReader(connection.identity, order.job, simulation_guard.speaker_for(order, site))
            request = OpenModel(site, order.job, reader.card, self.name, offer.checkpoint, keep=True)
            try:
                async with turn:
                    receipt = reader.receipt(await connection.request(request), self.name)
                if receipt is None or not is_receipt_of(start, receipt):
                    raise ProtocolError(f"the model at {site} is not the one that the server has on record.")
                answers.receipts[site] = receipt
            except Unreachable:
                answers.away.append(site)
            except Error as error:
                answers.faults[site] = error

        async def ask_all() -> None:
            turn = asyncio.Semaphore(SITES_AT_ONCE)
            await asyncio.gather(*(ask(site, turn) for site in sites))

        connection.run(ask_all())
        if answers.away:
            jobs.find(connection, order.job)  # raises if it is the server that has gone
        return answers


def _require_local_tensors(start: StartingModel, answers: _HolderAnswers, spec: JobSpec, sites: Sequence[str]) -> None:
    """Refuse now what the sites would refuse later: a job that cannot give each site its own local tensors back."""
    if not spec.local:
        raise ConfigError(f"cannot start from {start.in_words()}: {NEEDS_LOCAL}.")
    if lacking := [site for site in sites if site not in start.holders]:
        why = _reasons(answers) if answers.faults.keys() & set(lacking) else "only that job's result sites have them"
        fact = f"that job has weights.local, and {listing(lacking)} would lack the local tensors"
        raise ConfigError(f"cannot start from {start.in_words()}: {fact}: {why}.")


def _reasons(answers: _HolderAnswers) -> str:
    reasons = dict.fromkeys(str(answers.faults[site]).rstrip(".") for site in sorted(answers.faults))
    return "; ".join(list(reasons)[:5]) or "no site has it"
