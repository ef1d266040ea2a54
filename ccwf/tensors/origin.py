"""Where a model came from. It has a module of its own, so that naming it does not import NumPy."""

from typing import NamedTuple


class Origin(NamedTuple):
    """The job's id, the round that committed the model, and the hash of the job's bundle."""

    job: str = ""
    round: int | None = None
    bundle: str = ""
