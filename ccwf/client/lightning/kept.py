"""The patched trainer's part of `ccwf.client.state`. Its keys are stored, so they keep their names and meanings."""

from typing import Any

from ...errors import Error
from ..api import init
from ..trainers.plain_parts import completed, plain_part

KEY = "ccwf: lightning"
FORMAT = 1


def keep(name: str, value: object) -> None:
    init().state().setdefault(KEY, {"format": FORMAT})[name] = plain_part(value)


def kept(name: str) -> Any:
    """What was last kept under that name, in this run of the script or an earlier one, or None."""
    record = init().state().get(KEY, {"format": FORMAT})
    if record["format"] != FORMAT:
        raise Error("the trainer's state was saved by a newer release of ccwf. Upgrade this site")
    return record.get(name)


def load_into(owner: Any, state: Any) -> None:
    """Give a kept state dict to its newly built owner, such as an optimizer or a callback."""

    def warn() -> None:
        init().warn(
            f"the state of {type(owner).__name__} holds an object that is no plain value or tensor. That part started "
            "afresh with the script, so the model may differ from that of an undisturbed job"
        )

    owner.load_state_dict(completed(state, owner.state_dict(), warn))
