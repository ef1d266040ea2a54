"""Finding a result's studies. Their outputs are in a simulation's workspace or a download, and never at the server."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from ...errors import Error
from ...job.files.folder import WORKSPACE_MARKER
from ...protocol.events import Status
from ...storage.receipts import sha256_of
from ..recorded_result import RecordedResult, output_files
from .characteristics import StatisticsOutput, statistics_exhibits
from .exhibits import Exhibits
from .noisy_characteristics import NoisyStatisticsOutput, noisy_statistics_exhibits
from .regression import FitOutput, fit_exhibits
from .survival import SurvivalOutput, survival_exhibits

_STUDIES = ("statistics", "glm", "cox", "kaplan_meier")


class WithheldFigure(msgspec.Struct):
    """Something that a study does not show."""

    what: str
    why: str


@dataclass(frozen=True, slots=True)
class Studies:
    """A result's studies by their workflows' names: what to show of each, or a sentence on why there is nothing."""

    shown: dict[str, Exhibits] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)


def is_study(workflow: dict[str, Any]) -> bool:
    return workflow["use"] in _STUDIES


def studies_of(result: RecordedResult) -> Studies:
    studies = Studies()
    for index, workflow in enumerate(result.workflows):
        if is_study(workflow):
            try:
                studies.shown[workflow["name"]] = _exhibits(workflow["use"], _read(result, index))
            except Error as error:
                studies.lacking[workflow["name"]] = str(error)
            except (ValueError, LookupError, ArithmeticError, msgspec.ValidationError) as error:
                studies.lacking[workflow["name"]] = f"Its output is not of the shape that this release shows: {error}"
    return studies


def _read(result: RecordedResult, index: int) -> Any:
    """The workflow's output. The errors name no path, since a report is passed on to others."""
    workflow = result.workflows[index]
    if not workflow.get("output"):
        if result.status in (Status.SUBMITTED, Status.DISPATCHED, Status.RUNNING):
            raise Error("This study has no result yet: the job has not ended.")
        raise Error("This study has no result: it did not finish, or no site was told to keep it.")
    if (directory := result.directory) and os.path.isfile(directory / WORKSPACE_MARKER):  # noqa: PTH113 (never raises)
        absent, remedy = "it is missing from the workspace", "Simulate the job again to make it anew."
    else:
        absent = "the sites keep it, and the server never has it"
        remedy = f"In 'ccwf admin', download_job {result.job_id} fetches it, and writes a report with its tables."
    if not (copies := output_files(result, index)):
        raise Error(f"This study's output is not here: {absent}. {remedy}")
    from ...storage.stored_outputs import read_output  # late, since it imports NumPy

    for _, path in copies:
        with suppress(OSError, Error):
            if sha256_of(path) == workflow["output"]["sha256"]:
                return read_output(path).value
    raise Error(f"The copy of this study's output is damaged, or is of another run. {remedy}")


def _exhibits(use: str, output: Any) -> Exhibits:
    if use == "statistics" and isinstance(output, dict) and "epsilon" in output:
        exhibits = noisy_statistics_exhibits(msgspec.convert(output, NoisyStatisticsOutput))
    elif use == "statistics":
        exhibits = statistics_exhibits(msgspec.convert(output, StatisticsOutput))
    elif use == "kaplan_meier":
        exhibits = survival_exhibits(msgspec.convert(output, SurvivalOutput))
    else:
        exhibits = fit_exhibits(msgspec.convert(output, FitOutput))
    withheld = [(each.what, each.why) for each in msgspec.convert(output.get("withheld", []), list[WithheldFigure])]
    if withheld:
        exhibits.files["withheld.csv"] = [[what, why] for what, why in [("what", "why"), *withheld]]
    return replace(exhibits, withheld=withheld)
