"""The command `show_job`: all that an owner needs to decide on a job, or to see how it went. It runs nothing of it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from ..console.commands import command, folders
from ..errors import ConfigError, Error, NotAuthorized, escaped, suggest
from ..job.files.bundle import extract_bundle
from ..job.files.folder import JOB_FILE
from ..job.integration import Integration
from ..job.load import integration_among
from ..logs.job_log import read_log
from ..protocol.order import Order
from ..report.text import counted
from ..site.approval.decisions import Decision
from ..site.approval.intake import SHORT_ID
from ..site.approval.terms import fixed_overrides
from ..workflow.privacy import cost_in_words, total_cost
from .job_files import JobFile, changes, differences, files_in, numbered
from .job_summary import job_argument, job_facts, outcome_in_words, when
from .known_jobs import JobState, KnownJob
from .session import OwnerSession
from .written_files import WrittenFiles

SECTION_CHARACTERS = 20_000  # of job.yaml and of the diff, unless all is asked for
LOG_LINES = 10  # likewise
LOG_BYTES = 2**24  # from the end of a log, even if all is asked for
SECURE = "yes: this site's updates, counts and metrics leave only in masked sums"
NOT_SECURE = "no: others see this site's updates, counts and metrics"
ONLY_NOISY = "no: others see this site's own sums, but only with noise"
NO_FILES = "The job's files are not at this site: they are still on their way, or the job has ended or been deleted."


@command
@job_argument
@click.argument("names", nargs=-1, metavar="[FILE]...")
@click.option("--all", "whole", is_flag=True, help="Show every file, the whole difference and the whole log.")
@click.option("--save", "folder", metavar="DIR", shell_complete=folders, help="Unpack its files into a new folder.")
def show_job(session: OwnerSession, job: str, names: tuple[str, ...], whole: bool, folder: str | None) -> None:
    """Show a job, its files, what has changed since the last approval, and its log. Or show some of its files."""
    review = Review(session, session.jobs.find(job), whole=whole)
    session.decisions_to_write().note_reading(review.job.id, review.job.as_reviewed)
    if folder is not None:
        extract_bundle(review.require_bundle(), Path(folder).expanduser())
        text = f"Unpacked the job's {counted(len(review.files), 'file')} into {escaped(folder)}."
        session.output.answer({"job_id": review.job.id, "folder": folder}, text)
    elif names:
        files = [review.file(name) for name in names]
        value = {"job_id": review.job.id, "files": [_file_facts(file) | {"text": file.text} for file in files]}
        session.output.answer(value, _blocks(numbered(file) for file in files))
    elif session.output.as_json:
        session.output.answer(review.as_value())
    else:
        session.output.answer(None, review.as_text())


class Review:
    """One job as its owner is shown it.

    It is made from the signed overrides and from the bundle with the signed hash, which are what runs. The order's own
    account of the job's settings is left out, since nothing holds a submitter to it.
    """

    def __init__(self, session: OwnerSession, job: KnownJob, *, whole: bool) -> None:
        self.job = job
        self._whole = whole
        self._settings = session.settings()
        self._approvals = session.jobs.approvals
        self._state = session.jobs.state_of(job, self._settings)
        self._data = self._settings.data_for(job.order.name)
        self._bundle = self._approvals.bundle(job.order)
        self.files = files_in(self._bundle) if self._bundle else {}
        self._written = WrittenFiles(job, self._settings.policy)
        self._last_approval = self._approvals.decisions.last_approved(job.order.name)
        self._last_approved = session.jobs.get(self._last_approval.job) if self._last_approval else None

    def require_bundle(self) -> bytes:
        if self._bundle is None:
            raise Error(NO_FILES)
        return self._bundle

    def file(self, name: str) -> JobFile:
        self.require_bundle()
        if name not in self.files:
            raise ConfigError(f"the job has no file {name!r}.{suggest(name, self.files)}")
        return self.files[name]

    def as_value(self) -> dict[str, Any]:
        order = self.job.order
        earlier = self._last_approved
        files = [_file_facts(file) | ({"text": file.text} if self._whole else {}) for file in self.files.values()]
        return job_facts(self.job, self._state) | {
            "secure": order.secure,
            "privacy": _cost_as_value(order),
            "start_from": _starting_model(order),
            "data": self._data,
            "overrides": order.overrides,
            "changes": order.changes,
            "decisions": [structs.asdict(decision) for decision in self.job.decisions],
            "cautions": list(self._cautions()),
            "files": files if self._bundle else None,
            "compared_with": earlier and earlier.id,
            "changed_terms": self._changed_terms(),
            "changed_files": self._changed_files,
            "diff": None if self._earlier_files is None else list(self._shortened(self._diff())),
            "written_files": self._written.as_value(),
            "log": self._log(),
        }

    def as_text(self) -> str:
        shown = (
            self.files.values()
            if self._whole
            else [file for file in self.files.values() if file.name == self._job_file]
        )
        cautions = [f"! {escaped(caution)}" for caution in self._cautions()]
        log = [_log_line(entry) for entry in self._log()]
        return _blocks(
            [
                self._facts(),
                self._file_list(),
                *(self._shortened(numbered(file)) for file in shown),
                self._comparison(),
                self._written.lines(whole=self._whole),
                ["Log:" if self._whole else "End of its log:", *log] if log else [],
                cautions,  # last, so that no length of text can push them out of sight
                self._next_steps(),
            ]
        )

    def _facts(self) -> Iterator[str]:
        job = self.job
        order = job.order
        fixed = fixed_overrides(order)
        overrides = [
            f"{key} = {text}" + ("" if key in fixed else "   (an approval leaves this open)")
            for key, text in order.overrides.items()
        ]
        overrides += [f"{key} = {json.dumps(value)}   (set by a resume)" for key, value in order.changes.items()]
        facts = {
            "job": [job.id],
            "name": [order.name],
            "status": [outcome_in_words(job, self._state)],
            "submitter": [f"{job.submitter.name} ({job.submitter.org or 'no org'})"],
            "received": [when(job.time)],
            "resumed": [counted(order.attempt, "time")] if order.attempt else [],
            "sites": [", ".join(order.sites)],
            "secure": [SECURE if order.secure else ONLY_NOISY if order.privacy else NOT_SECURE],
            "privacy": [f"it costs {_cost(order)}"] if order.privacy else [],
            "from": [order.start_from.in_words()] if order.start_from else [],
            "data": [self._data or "none"],
            "bundle": [order.bundle],
            "overrides": overrides or ["none"],
            "decisions": [_in_words(decision) for decision in job.decisions],
        }
        for title, lines in facts.items():
            for number, line in enumerate(lines):
                yield f"{'' if number else title:<11}{escaped(line)}"

    def _file_list(self) -> Iterator[str]:
        if self._bundle is None:
            yield NO_FILES
            return
        yield f"{'BYTES':>11}  {'KIND':<18}{'':<9}FILE"
        for name, file in self.files.items():
            kind = ("text" if file.text is not None else "binary") + (" executable" if file.executable else "")
            change = (self._changed_files or {}).get(name, "")
            yield f"{len(file.contents):>11,}  {kind:<18}{change:<9}{escaped(name)}"

    def _rejections(self) -> Iterator[str]:
        """Point out the rejection of a job like this one, or of the one against which only its difference is shown."""
        decisions = self._approvals.decisions
        terms = self.job.terms(self._settings)
        alike = decisions.on_terms(terms)
        if alike is not None and alike.kind == "rejected" and alike.job != self.job.id:
            yield f"Job {alike.job[:SHORT_ID]}, which differs at most in numbers, was {_in_words(alike)}"
        if (approval := self._last_approval) is not None and approval.terms != terms:
            since = decisions.on_terms(approval.terms)
            if since is not None and since.kind == "rejected":
                yield f"Job {approval.job[:SHORT_ID]}, with which it is compared, was later {_in_words(since)}"

    def _cautions(self) -> Iterator[str]:
        yield from self._rejections()
        if failure := self._approvals.failure_that_holds(self.job.order, self._settings):
            yield (
                f"Private jobs wait until you approve one, since a sum of job {failure.job[:SHORT_ID]} has failed. "
                "The budget does not cover what a failure tells of a patient: read that job's log first."
            )
        yield from (f"{file.name} {caution}." for file in self.files.values() if (caution := file.caution))
        try:
            contents = self._approvals.contents(self.job.order)
        except NotAuthorized as error:
            yield f"The job cannot run: {error}"
            return
        if contents is None:
            return
        yield from self._integration.cautions(self.job.order.overrides_in_force, self.job.order.sites)
        for each in contents.own_classes:
            where = "outside this site's sandbox" if self._settings.confines else "where no sandbox can confine it"
            yield f"The job brings {each}. That runs beside the job's keys, {where}: it can read the kit and the data."
        if contents.own_classes and self.job.order.secure:
            yield "The job is secure only if those classes hand over nothing of this site's but in sums."
        if contents.code and self.job.order.privacy:
            yield "The job is private only if its code makes each row from one patient's data, under that patient's id."
        if contents.code and self._written.why_they_stay is None:
            yield "This site has outputs: true, so the job's code can hand over any file, also a copy of the data."
        if contents.code and not self._settings.confines:
            yield "This site has no sandbox: the job's code can do whatever the daemon's user can."

    @cached_property
    def _job_file(self) -> str:
        """The name of the file that configures the job."""
        return next((name for name in (JOB_FILE, *self._integration.job_files) if name in self.files), JOB_FILE)

    @cached_property
    def _integration(self) -> Integration:
        """It is told by the files, since only the job's process holds the order's `layout` to them."""
        return integration_among({name: file.contents for name, file in self.files.items()})

    @cached_property
    def _earlier_files(self) -> dict[str, JobFile] | None:
        """The files of the last approved job of this name, if both jobs' files are here."""
        if self._last_approved is None or self._bundle is None:
            return None
        bundle = self._approvals.bundle(self._last_approved.order)
        return None if bundle is None else files_in(bundle)

    @cached_property
    def _changed_files(self) -> dict[str, str] | None:
        return None if self._earlier_files is None else changes(self._earlier_files, self.files)

    def _changed_terms(self) -> dict[str, tuple[object, object]]:
        """The old and the new value of all else that differs from the last approved job of this name."""
        earlier = self._last_approved
        if earlier is None or self._last_approval is None:
            return {}
        job = self.job
        pairs: dict[str, tuple[object, object]] = {
            "submitter": (earlier.submitter.name, job.submitter.name),
            "submitter's org": (earlier.submitter.org, job.submitter.org),
            "sites": (", ".join(earlier.order.sites), ", ".join(job.order.sites)),
            "secure": (str(earlier.order.secure).lower(), str(job.order.secure).lower()),
            "privacy cost": (_cost(earlier.order), _cost(job.order)),
            "starting model": (_starting_model(earlier.order), _starting_model(job.order)),
            "data": (self._last_approval.data, self._data),
        }
        for key in {**earlier.order.overrides, **job.order.overrides}:
            pairs[f"override {key}"] = (earlier.order.overrides.get(key), job.order.overrides.get(key))
        return {title: (old, new) for title, (old, new) in pairs.items() if old != new}

    def _diff(self) -> Iterator[str]:
        return differences(self._earlier_files or {}, self.files)

    def _comparison(self) -> Iterator[str]:
        earlier = self._last_approved
        if earlier is None:
            yield "No job of this name has been approved here."
            return
        terms = self._changed_terms()
        if earlier.id == self.job.id and not terms:
            yield "This is the last approved job of its name."
            return
        yield f"Compared with job {earlier.id[:SHORT_ID]}, the last approved one of this name:"
        for title, (old, new) in terms.items():
            yield escaped(
                f"{title}: was {'not given' if old is None else old}, is {'not given' if new is None else new}"
            )
        if self._earlier_files is None:
            yield "The files cannot be compared, since those of one job are not here."
        elif not self._changed_files:
            yield "The files are the same."
        else:
            yield from self._shortened(self._diff())

    def _shortened(self, lines: Iterable[str]) -> Iterator[str]:
        room = SECTION_CHARACTERS
        for line in lines:
            room -= len(line) + 1
            if room < 0 and not self._whole:
                yield f"! The rest is left out. show_job {self.job.id[:SHORT_ID]} --all shows it."
                return
            yield line

    def _log(self) -> list[dict[str, Any]]:
        lines = read_log(self.job.directory, LOG_BYTES if self._whole else 2**16).split("\n")
        entries = [_log_entry(line) for line in lines if line]
        return entries if self._whole else entries[-LOG_LINES:]

    def _next_steps(self) -> Iterator[str]:
        short_id = self.job.id[:SHORT_ID]
        if self.files and not self._whole:
            yield f"show_job {short_id} FILE shows a file, and show_job {short_id} --all every one."
        if self._state is JobState.WAITING:
            yield f"Decide with approve_job {short_id}, or reject_job {short_id} REASON."


def _cost(order: Order) -> str | None:
    return cost_in_words(total_cost(order.privacy)) if order.privacy else None


def _cost_as_value(order: Order) -> dict[str, float] | None:
    return structs.asdict(total_cost(order.privacy)) | {"rho": order.rho} if order.privacy else None


def _starting_model(order: Order) -> str | None:
    return order.start_from.in_words() if order.start_from else None


def _in_words(decision: Decision) -> str:
    reason = f": {decision.reason}" if decision.reason else ""
    return f"{decision.kind} by {decision.user}, {when(decision.time)}{reason}"


def _file_facts(file: JobFile) -> dict[str, Any]:
    return {
        "name": file.name,
        "bytes": len(file.contents),
        "sha256": file.sha256,
        "executable": file.executable,
        "binary": file.text is None,
        "caution": file.caution,
    }


def _log_entry(line: str) -> dict[str, Any]:
    """A line that is no JSON object, as when a crash cut it short, becomes an entry's `event`."""
    with suppress(ValueError, RecursionError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    return {"event": line}


def _log_line(entry: dict[str, Any]) -> str:
    fields = [
        f"{key}={value}" for key, value in entry.items() if key not in ("timestamp", "level", "event", "site", "job")
    ]
    words = [str(entry.get("timestamp", ""))[:19], str(entry.get("level", "")), str(entry.get("event", "")), *fields]
    return f"  {escaped(' '.join(words).strip())}"


def _blocks(blocks: Iterable[Iterable[str]]) -> str:
    """The blocks of lines, with an empty line between them."""
    return "\n\n".join(filter(None, ("\n".join(block) for block in blocks)))
