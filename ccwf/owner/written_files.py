"""The part of `show_job` about the files that a job has written at this site with `ctx.output`."""

from collections.abc import Iterator
from typing import Any

from ..errors import escaped
from ..gate.rules import why_files_stay
from ..protocol.policy import SiteRules
from ..storage.site_files import PLACE, list_files
from .known_jobs import KnownJob

SHOWN = 20  # files, unless all is asked for


class WrittenFiles:
    """The files that an admin would get from this site with `download_job --files`, by the policy as it is now."""

    def __init__(self, job: KnownJob, rules: SiteRules) -> None:
        self._folder = job.directory.joinpath(*PLACE)
        self._listed = list_files(job.directory)
        self.why_they_stay = why_files_stay(rules, secure=job.order.secure, private=bool(job.order.privacy))

    def as_value(self) -> dict[str, Any]:
        return {
            "folder": str(self._folder),
            "may_leave": self.why_they_stay is None,
            "files": [{"name": file.name, "bytes": file.size} for file in self._listed.files],
            "left_out": [{"name": name, "reason": why} for name, why in self._listed.left_out],
        }

    def lines(self, *, whole: bool) -> Iterator[str]:
        rows = [f"{file.size:>11,}  {escaped(file.name)}" for file in self._listed.files]
        rows += [f"{'never sent':>11}  {escaped(name or '.')}: {why}" for name, why in self._listed.left_out]
        if not rows:
            return
        yield f"Files that it has written to hand over, in {escaped(str(self._folder))}:"
        yield from rows if whole else rows[:SHOWN]
        if not whole and len(rows) > SHOWN:
            yield f"{'':>11}  and {len(rows) - SHOWN:,} more, which --all lists"
        if self.why_they_stay:
            yield f"They stay at this site: {self.why_they_stay}."
        else:
            yield "Whoever may download the job's models from this site can fetch them."
