"""How a workflow has ended. The ledger keeps this, so that a resume can go back there and give it more rounds."""

from enum import StrEnum

from msgspec import Struct

from ..protocol.messages import CheckpointRef, StateSaved


class EndCause(StrEnum):
    """Why a workflow makes no more rounds. The values are stored."""

    ALL_ROUNDS = "all rounds"
    OWN_CHOICE = "own choice"  # as by `patience`
    STOPPED = "stopped"  # by `stop_job`
    CUT_SHORT = "cut short"  # by a resume that lowered `num_rounds` to the rounds that were committed


class WorkflowEnd(Struct, frozen=True, kw_only=True):
    """The ledger's fields of these names, as they were when a workflow ended. The field names are stored."""

    cause: EndCause
    checkpoint: CheckpointRef
    results: dict[str, CheckpointRef]
    produced: tuple[str, ...]
    result_sites: tuple[str, ...]
    kept_from_earlier: list[CheckpointRef]
    states: dict[str, list[StateSaved]]
