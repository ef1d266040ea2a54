"""Learning from the sites which models a job has, after the server was restored from a backup of an earlier time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import structs

from ...errors import Error
from ...job_store.store import Store, StoredJob
from ...logs import log
from ...protocol.events import JobFinished, ModelFile, Notice
from ...protocol.messages import CheckpointRef
from ...protocol.requests import Recall, Recollection, ToSite
from ...protocol.results import LAST, is_output, result_in_words
from ...supervision.commit_ledger import CommitLedger

WITNESSES = 2  # sites that must say that the server is behind, so that no single one can replace a job's models
PATIENCE = 20.0  # seconds for a site's answer, for which it may have to read a checkpoint and load the job


class CatchUp:
    """The server's way to the newest models of the jobs that it found in its store."""

    def __init__(self, store: Store, pass_on: Callable[[str, ToSite, float], Awaitable[Any]]) -> None:
        self._store = store
        self._pass_on = pass_on
        self._started = time.time()
        self._settled: set[tuple[str, int]] = set()  # the jobs, with their attempts, for which all sites have answered

    async def with_newest_models(self, job: StoredJob) -> StoredJob:
        """The job as it is stored once its connected sites have been heard."""
        order = job.order
        may_be_behind = job.record.submitted < self._started and (order.job, order.attempt) not in self._settled
        if not (may_be_behind and job.record.status.finished):
            return job
        answers: dict[str, Recollection] = {}

        async def ask(site: str) -> None:
            with suppress(Error):
                answers[site] = await self._pass_on(
                    site, Recall(order.job, job.ledger.line, len(job.ledger.reopened)), PATIENCE
                )

        await asyncio.gather(*map(ask, order.sites))
        found = self._store.find(order.job)
        if not found or found[0].order != order:  # it was deleted or resumed meanwhile, which the caller finds out
            return job
        if len(answers) == len(order.sites):
            self._settled.add((order.job, order.attempt))
        self._enter(found[0], {site: answers[site] for site in order.sites if site in answers})
        return found[0]

    def _enter(self, job: StoredJob, answers: Mapping[str, Recollection]) -> None:
        ledger = job.ledger
        latest_view = max((answer.view for answer in answers.values()), default=0)
        if latest_view > ledger.view:  # or the sites would refuse the views of a resume
            ledger.view = latest_view
            self._store.save(job)
        details = []
        if take_newer_models(ledger, answers):
            round = ledger.results[LAST].round
            news = f"the sites have a model of round {round}, which the server had no record of"
            details.append((round, f"{news}. It is now the job's last"))
        for name in take_newer_outputs(ledger, answers):
            news = f"the sites have written {result_in_words(name)}, which the server had no record of"
            details.append((ledger.results[name].round, news))
        if not details:
            return
        assert ledger.outcome is not None
        ledger.outcome = JobFinished(ledger.outcome.failure, ledger.models())
        job.record.is_behind_sites = True
        for _, detail in details:
            log.warning("job %s: %s", job.order.job, detail, job=job.order.job)
        notices = [Notice(time.time(), "server_restored", None, round, detail) for round, detail in details]
        self._store.save(job, [*notices, ledger.outcome], resumed=True)  # which replaces the job's last event


def take_newer_models(ledger: CommitLedger, answers: Mapping[str, Recollection]) -> bool:
    """Make the sites' newest model the ledger's `last`, if it is newer than that. Returns whether it was.

    The ledger's `best` goes, since a later round may have been better. The sites know theirs only once it is a file.
    """
    ahead = {site: answer for site, answer in answers.items() if answer.is_ahead}
    if len(ahead) < WITNESSES:
        return False
    written = {site: answer.written[LAST] for site, answer in ahead.items() if LAST in answer.written}
    checkpoints = {site: answer.checkpoint for site, answer in ahead.items() if answer.checkpoint}
    known = ledger.results.get(LAST)
    newest_known = (known.view, known.round) if known else (-1, -1)
    newest_file = max(((model.view, model.round) for model in written.values()), default=(-1, -1))
    newest_checkpoint = max(((ref.view, ref.round) for ref in checkpoints.values()), default=(-1, -1))
    if max(newest_file, newest_checkpoint) <= newest_known:
        return False
    ledger.files_before_reopening = {}
    outputs = {name: file for name, file in ledger.files.items() if is_output(name)}
    their_commits = {name: commit for name, commit in ledger.results.items() if name in outputs}
    if newest_checkpoint > newest_file:
        holders = tuple(site for site, ref in checkpoints.items() if (ref.view, ref.round) == newest_checkpoint)
        ledger.results = their_commits | {LAST: structs.replace(checkpoints[holders[0]], holders=holders)}
        ledger.produced = (LAST,)
        ledger.result_sites = ahead[holders[0]].result_sites
        ledger.files = outputs
        return True
    sites = [site for site, model in written.items() if (model.view, model.round) == newest_file]
    ledger.results = their_commits | {LAST: CheckpointRef(*newest_file, digest=b"", holders=())}
    ledger.produced = ()
    ledger.files = outputs | {
        name: ModelFile(
            None, tuple(site for site in sites if ahead[site].written.get(name) == model), model.round, model.digest
        )
        for name, model in ahead[sites[0]].written.items()
        if not is_output(name)
    }
    return True


def take_newer_outputs(ledger: CommitLedger, answers: Mapping[str, Recollection]) -> list[str]:
    """Enter the outputs that sites have written, unless the ledger has them or later ones. Returns their names."""
    ahead = {site: answer.written for site, answer in answers.items() if answer.is_ahead}
    if len(ahead) < WITNESSES:
        return []
    taken = []
    for name in sorted({name for written in ahead.values() for name in written if is_output(name)}):
        found = {site: written[name] for site, written in ahead.items() if name in written}
        newest = max(found.values(), key=lambda file: (file.view, file.round))
        known = ledger.results.get(name)
        if known and (known.view, known.round, name in ledger.files) > (newest.view, newest.round, False):
            continue
        sites = tuple(site for site, file in found.items() if file == newest)
        ledger.results[name] = CheckpointRef(newest.view, newest.round, digest=b"", holders=())
        ledger.produced = tuple(other for other in ledger.produced if other != name)
        ledger.files[name] = ModelFile(None, sites, newest.round, newest.digest)
        taken.append(name)
    return taken
