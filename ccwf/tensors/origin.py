"""Where a model came from. It has a module of its own, so that naming it does not import NumPy."""

from typing import NamedTuple


class Origin(NamedTuple):
    """The job's id, the round that committed the model, and the hash of the job's bundle."""

    job: str = ""
    round: int | None = None
    bundle: str = ""
    lacks: tuple[str, ...] = ()
    """The patterns of `weights.local`, if this is only the shared part of a model."""
    site: str = ""
    """The site whose local tensors the model holds, if it holds any."""
