"""`ccwf.connect`. Where NVFlare's API has a method for a purpose, the method here has its name."""

import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import msgspec
from msgspec import structs

from ..errors import ConfigError, Error, JobStateError, NotAuthorized, Timeout, Unreachable, listing, suggest
from ..job.bundle import make_bundle
from ..job.load import load_job
from ..job.orders import make_order
from ..job.overrides import from_values
from ..job.spec import JobSpec
from ..kit.kit import open_kit
from ..report.record import Recorder, write_result
from ..report.result import FILE_NAME, JobResult
from ..server import requests as r
from ..trust.certificates import Root
from ..trust.credentials import SERVER
from ..trust.encoding import decode
from ..trust.roles import require
from ..workflow import links
from ..workflow.events import Evaluated, Event, JobFinished, Logged, SiteActive
from ..workflow.plan import named_sites
from ..workflow.protocol import Order
from ..workflow.records import Score
from .download import download_model
from .link import Link

Where: TypeAlias = str | os.PathLike[str]


def connect(kit: Where, *, timeout: float = 5) -> "Admin":
    """Connect with an admin's kit. A request fails once the server has been out of reach for `timeout` seconds."""
    return Admin(kit, timeout)


class Admin:
    """Wherever a job's id is taken, its beginning will do."""

    def __init__(self, kit: Where, timeout: float) -> None:
        self._kit = open_kit(kit, "admin")
        self._link = Link(self._kit, timeout)
        try:
            self._overview()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def submit_job(self, folder: Where, overrides: Mapping[str, Any] | None = None) -> str:
        """Check, sign and upload a job, and return its id without waiting for it to run."""
        return self._submit(Path(folder).expanduser(), from_values(overrides or {}))

    def clone_job(self, job_id: str) -> str:
        """Submit the same code and settings, for the same sites, as a new job of this admin's."""
        return self._send(structs.replace(self._order(job_id), job=str(uuid.uuid4()), attempt=0))

    def resume_job(self, job_id: str) -> str:
        """Go on with a failed or aborted job from its last committed round, under the same id."""
        order = self._order(job_id)
        return self._send(structs.replace(order, attempt=order.attempt + 1))

    def abort_job(self, job_id: str) -> None:
        self._link.ask(r.Abort(job_id))

    def delete_job(self, job_id: str) -> None:
        """Remove a finished job from the server, and its checkpoints from the sites. Their models and logs stay."""
        self._link.ask(r.Delete(job_id))

    def list_jobs(
        self,
        detailed: bool = False,
        limit: int | None = None,
        id_prefix: str | None = None,
        name_prefix: str | None = None,
        reverse: bool = False,
    ) -> list[dict[str, Any]]:
        """The newest `limit` jobs, oldest first unless `reverse`."""
        found: list[r.JobInfo] = []
        while limit is None or len(found) < limit:
            before = found[-1].submit_time if found else None
            page = self._link.ask(r.ListJobs(name_prefix or "", id_prefix or "", 200, before))
            found += page
            if len(page) < 200:
                break
        keys = None if detailed else ("job_id", "job_name", "status", "submit_time", "duration")
        jobs = [{k: v for k, v in _meta(job).items() if keys is None or k in keys} for job in found[:limit]]
        return jobs if reverse else jobs[::-1]

    def get_job_meta(self, job_id: str) -> dict[str, Any]:
        return _meta(self._job(job_id))

    def get_job_status(self, job_id: str) -> str:
        return str(self._job(job_id).status)

    def follow(self, job_id: str, timeout: float | None = None) -> Iterator[Event]:
        """The job's events, from its first to `JobFinished`. It outlasts a restart of the server."""
        job, shown = self._job(job_id).job_id, dict[str, SiteActive]()
        due = None if timeout is None else time.monotonic() + timeout
        page = self._link.ask(r.GetEvents(job, 0))
        while True:
            yield from (decode(memoryview(event), Event) for event in page.events)
            if page.finished:
                return
            yield from (active for active in page.activity if shown.get(active.site) != active)
            shown = {active.site: active for active in page.activity}
            try:
                left = due and due - time.monotonic()
                page = self._link.ask(r.GetEvents(job, page.next, page.tick), patient=True, timeout=left)
            except TimeoutError:
                raise Timeout(f"job {job} has not finished within {timeout:g} s. It goes on.") from None

    def wait_for_job(self, job_id: str, timeout: float | None = None) -> JobResult:
        """The result of a job that failed, too. Its models come with `download_job_result`."""
        recorder = Recorder()
        for event in self.follow(job_id, timeout or None):
            recorder.add(event)
        return JobResult._of(recorder.document(), None)

    def monitor_job(
        self, job_id: str, timeout: float | None = None, cb: Callable[..., bool | None] | None = None
    ) -> JobResult | None:
        """Like `wait_for_job`, but calls `cb(admin, job_id, meta)` as the job moves. If that returns False, None."""
        recorder, last = Recorder(), None
        for event in self.follow(job_id, timeout or None):
            recorder.add(event)
            if cb is not None and not isinstance(event, Logged | SiteActive):
                meta = self.get_job_meta(job_id)
                if (state := (meta["status"], meta["workflow"], meta["round"])) != last and cb(
                    self, job_id, meta
                ) is False:
                    return None
                last = state
        return JobResult._of(recorder.document(), None)

    def download_job_result(self, job_id: str, destination: Where | None = None) -> JobResult:
        """Write result.json and `models/`. A model that no site hands over is left out, with a warning."""
        result, refusals = self._download(job_id, destination)
        for refusal in refusals:
            warnings.warn(refusal, stacklevel=2)
        return result

    def get_job_logs(self, job_id: str, target: str = SERVER) -> str:
        """The last MiB of the job's log at the server or a site: a JSON object per line."""
        text: str = self._link.ask(r.GetLog(target, job_id))
        return text

    def get_system_info(self) -> dict[str, Any]:
        """The server, its open jobs, and each site with its round, action and last report."""
        overview = self._overview()
        info: dict[str, Any] = msgspec.to_builtins(overview)
        return info | {"jobs": [_meta(job) for job in overview.jobs]}

    def get_connected_client_list(self) -> list[str]:
        return [site.name for site in self._overview().sites if site.state == "connected"]

    def get_machine_info(self, target: str = SERVER) -> dict[str, Any]:
        facts: dict[str, Any] = self._link.ask(r.GetMachine(target))
        return facts

    def get_audit_trail(self, limit: int = 100) -> list[dict[str, Any]]:
        return [structs.asdict(entry) for entry in self._link.ask(r.GetAudit(limit))]

    def disable_client(self, site: str) -> None:
        self._link.ask(r.SetDisabled(site, True))

    def enable_client(self, site: str) -> None:
        self._link.ask(r.SetDisabled(site, False))

    def shutdown(self, target: str) -> None:
        """Stop the daemon of a site, or of the `server`. Running jobs go on if it is started again in time."""
        self._link.ask(r.Shutdown(target))

    def check_links(self, sites: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Have each pair of connected sites exchange a sealed probe. Units are seconds and bytes."""
        connected = self.get_connected_client_list()
        if away := [site for site in sites or () if site not in connected]:
            raise Unreachable(f"not connected: {listing(away)}.{suggest(away[0], connected)}")
        if len(chosen := tuple(dict.fromkeys(sites or connected))) < 2:
            raise Unreachable(f"it takes two connected sites to check a link, and there are {len(chosen)}.")
        self._upload(links.DIGEST, links.BUNDLE)
        job = self._send(Order(str(uuid.uuid4()), "check_links", links.DIGEST, {}, chosen, 2, 0, {}))
        try:
            events = list(self.follow(job, timeout=120 + 5 * len(chosen) ** 2))
        except BaseException:
            with suppress(Error):
                self.abort_job(job)
            raise
        self.delete_job(job)
        if isinstance(end := events[-1], JobFinished) and end.failure:
            raise Error(
                f"the check failed{f' at {end.failure.site}' if end.failure.site else ''}: {end.failure.message}"
            )
        [rows] = [event.record.scores for event in events if isinstance(event, Evaluated)]
        return [_link(sender, to, rows.get(to, {}).get(sender)) for sender in chosen for to in chosen if sender != to]

    def _overview(self) -> r.Overview:
        overview: r.Overview = self._link.ask(r.GetOverview())
        return overview

    def _job(self, prefix: str) -> r.JobInfo:
        info: r.JobInfo = self._link.ask(r.GetJob(prefix))[0]
        return info

    def _order(self, prefix: str) -> Order:
        """Verified, or the server could have this admin sign any code."""
        signer, order = Root(self._kit.identity.root).verify(
            self._link.ask(r.GetJob(prefix))[1], Order, expired_ok=True
        )
        if not order.job.startswith(prefix.lower()):
            raise NotAuthorized("the server answered with another job than the one that was asked for.")
        if not links.is_probe(order):
            require(signer, "manage" if order.attempt else "submit", signer)
        return order

    def _submit(
        self, folder: Path, overrides: dict[str, str], on_note: Callable[[str], None] = lambda note: None
    ) -> str:
        spec = load_job(folder, overrides)
        sites = _close_sites(spec, self._overview().sites)
        spec, bundle = load_job(folder, overrides, sites), make_bundle(spec.folder)
        for note in spec.notes:
            on_note(note)
        self._upload(bundle.digest, bundle.data)
        return self._send(make_order(spec, bundle.digest, overrides, sites))

    def _upload(self, digest: str, data: bytes) -> None:
        offset = 0
        while offset < len(data):
            offset = self._link.ask(r.Upload(digest, len(data), offset, data[offset : offset + r.PIECE]))

    def _send(self, order: Order) -> str:
        self._link.ask(r.Submit(self._kit.identity.sign(order)))
        return order.job

    def _download(self, job_id: str, destination: Where | None) -> tuple[JobResult, list[str]]:
        info, recorder, page = self._job(job_id), Recorder(), r.Page([], 0, False, [], 0)
        job, directory = info.job_id, Path(info.job_id if destination is None else destination).expanduser()
        while not page.finished:
            page = self._link.ask(r.GetEvents(job, page.next, download=True))
            if not page.finished and not (page.events and info.status.finished):
                raise JobStateError(f"job {job} is {info.status}. Wait until it has finished.")
            for event in page.events:
                recorder.add(decode(memoryview(event), Event))
        document, refusals = recorder.document(), []
        _claim(directory, job)
        write_result(document, directory)
        sites = self._order(job).sites
        for which in _MODELS:
            path, model, reasons = directory / "models" / f"{which}.safetensors", document["models"][which], []
            for site in (site for site in model["sites"] if site in sites) if model else ():
                try:
                    self._link.run(
                        download_model(self._link, self._kit.identity, job, site, which, model["sha256"], path)
                    )
                    break
                except Error as error:
                    reasons.append(str(error).rstrip("."))
            else:
                refusals += [f"the {which} model was not downloaded: {'; '.join(reasons[:5])}."] * bool(model)
        return JobResult.load(directory), refusals


_MODELS: tuple[Literal["last", "best"], ...] = ("last", "best")


def _claim(directory: Path, job: str) -> None:
    """Nothing of another job is overwritten, or left to be taken for this one's."""
    if (directory / FILE_NAME).exists():
        if JobResult.load(directory).job_id != job:
            raise ConfigError(f"{directory} holds the result of another job. Name another folder.")
    elif any((directory / "models" / f"{which}.safetensors").exists() for which in _MODELS):
        raise ConfigError(f"{directory / 'models'} holds models already. Name another folder.")


def _close_sites(spec: JobSpec, known: Sequence[r.SiteInfo]) -> tuple[str, ...]:
    """Those that the job lists; or else those connected now; or if these are too few, all that are provisioned."""
    usable = [site.name for site in known if site.state in ("connected", "not connected")]
    if isinstance(spec.sites, tuple):
        names = [site.name for site in known]
        if strangers := [site for site in spec.sites if site not in names]:
            raise ConfigError(*(f"the project has no site {site!r}.{suggest(site, names)}" for site in strangers))
        return spec.sites
    connected = [site.name for site in known if site.state == "connected"]
    if len(usable) < spec.sites:
        advice = (
            f"Provision more, or submit with --set job.sites={len(usable)}." if len(usable) > 1 else "Provision more."
        )
        raise ConfigError(f"the job needs {spec.sites} sites, and the project has {len(usable)}. {advice}")
    named = {site for workflow in spec.workflows for site in named_sites(workflow.controller)}
    least = max(spec.sites, *(workflow.controller.min_clients for workflow in spec.workflows))
    return tuple(connected if len(connected) >= least and named <= set(connected) else usable)


def _meta(job: r.JobInfo) -> dict[str, Any]:
    meta: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(job))
    return meta | {"duration": job.start_time and (job.end_time or time.time()) - job.start_time}


def _link(sender: str, receiver: str, score: Score | None) -> dict[str, Any]:
    found = score.metrics if score else {}
    route = "none" if score is None else "direct" if found.get("direct") else "relay"
    return {"from": sender, "to": receiver, "route": route} | {key: found.get(key) for key in ("latency", "throughput")}
