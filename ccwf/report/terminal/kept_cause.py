"""Why a simulated private job has failed. Its result does not say, but whoever simulates it has the sites' logs."""

import json
from contextlib import suppress

from ...console.text import printable
from ...errors import Error
from ...gate.private_jobs import PROCESS_ENDED, SUM_FAILED
from ...logs.job_log import read_log
from ...storage.local_copies import SITES
from ..recorded_result import RecordedResult

_IN_PLACE_OF_A_CAUSE = (SUM_FAILED, PROCESS_ENDED)
_END_OF_LOG = 2**20  # bytes


def kept_cause(result: RecordedResult) -> str | None:
    """The last error in the log of the site that has failed. It may depend on the data, so it goes into no file."""
    error = result.error or {}
    if result.directory is None or not error.get("message", "").startswith(_IN_PLACE_OF_A_CAUSE):
        return None
    with suppress(Error, ValueError):
        for line in reversed(read_log(result.directory / SITES / error["site"], _END_OF_LOG).splitlines()):
            entry = json.loads(line)
            if entry["level"] == "error" and not entry["event"].startswith(_IN_PLACE_OF_A_CAUSE):
                return f"The cause, which a deployed site would keep to itself: {printable(entry['event'])}"
    return None
