"""What passes between a script and its executor, whether they share a process or not."""

from typing import Protocol

from msgspec import Struct

from ..tensors.packed import Weights


class Setting(Struct, frozen=True):
    """What holds for the whole job."""

    site: str
    sites: tuple[str, ...]
    job_id: str
    job_seed: int
    folder: str
    torch: bool


class Task(Struct, frozen=True):
    kind: str
    """train, evaluate or submit_model."""
    name: str
    """What the script knows it by."""
    round: int
    total_rounds: int


class Answer(Struct, frozen=True):
    examples: int | None
    """None if the script gave no count."""
    metrics: dict[str, float]
    difference: bool


class Link(Protocol):
    def wait(self, timeout: float | None) -> Task | None:
        """The task that is due, without taking it. None once the job is over or the time is up."""

    def take(self) -> Weights:
        """The weights of the task that is due, which the script now has to answer."""

    def answer(self, answer: Answer, weights: Weights) -> None:
        """Returns when the script is free to change `weights`."""

    def log(self, name: str, value: float) -> None: ...
