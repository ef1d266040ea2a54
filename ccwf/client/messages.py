"""What passes between a script and its executor, whether they share a process or not."""

from typing import Any, Protocol

from msgspec import Struct

from ..tables.shapes import TableShape
from ..tables.site import SiteTables
from ..tensors.packed import Weights
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.pooling.parts import Part


class Setting(Struct, frozen=True):
    """What a script is told once, since it holds for the whole job."""

    site: str
    sites: tuple[str, ...]
    job_id: str
    job_seed: int
    folder: str
    torch: bool
    """Whether `params` holds PyTorch tensors, and not NumPy arrays."""
    shutdown_timeout: float
    data: bytes | None
    """The site's data path, as bytes, since a path need not be valid text."""
    workdir: bytes
    tables: SiteTables
    shares_logs: bool
    tasks: tuple[str, ...]
    """The kinds of task that the script may get."""
    launch_once: bool = True
    """False if each run of the script takes one task."""
    withholds_left_out_tensors: bool = False
    """Whether the script has to do without the tensors that it leaves out of its updates.

    By default it gets their first values where it asks for one by name, and in each run if it has one for each task.
    """
    counts_repeated_examples: bool = False
    """Whether a patched trainer's weight counts every place in its batches, and so may exceed the site's examples."""
    layer_separator: str = ""
    """If it is set, `params` has a list for each layer: see `layer_lists.py`."""
    train_meta: dict[str, Any] = {}
    """What an integration adds to the `meta` of each model to train."""
    integration_details: dict[str, Any] = {}
    """Plain values for the functions that an integration provides to scripts."""


class ScriptTask(Struct, frozen=True):
    """One task for a script. Its weights are passed beside it."""

    kind: str
    """train, evaluate or submit_model."""
    name: str
    """The name that `get_task_name` returns."""
    round: int
    total_rounds: int
    held_back: tuple[str, ...] = ()
    """The tensors that the script leaves out of its updates. Only the first model of each run has them."""
    restores_itself: bool = False
    """Whether the first model lacks them too, since the script has kept its own values."""
    workflow: str = ""
    params: dict[str, Any] = {}
    """The job's params, with the workflow's own laid over them."""


class ScriptAnswer(Struct, frozen=True):
    """A script's answer to a task. Its weights are passed beside it."""

    steps: float | None
    """None if the script gave no count."""
    metrics: dict[str, float]
    difference: bool
    uses_state: bool
    """Whether the script will hand over its state, when it next asks for a task or ends."""
    takes_whole_models: bool
    """Whether a patched trainer looks after the tensors that the updates leave out."""
    pooled: dict[str, Part] = {}
    """The parts of those `metrics` that are a `Sum`, `Mean` or `AUC`."""


class ExecutorLink(Protocol):
    """The calls that a script's session makes to its executor.

    `ScriptHost` answers them. A script in a thread calls it directly, and a command calls it through a `SocketLink`.
    """

    def wait(self, timeout: float | None) -> ScriptTask | None:
        """The task that is due, without taking it. None once the job is over or the time is up."""

    def tell_ranks(self, running: bool) -> None:
        """Pass on to the other ranks what `is_running` has just returned at rank 0."""

    def ask_rank_zero(self, call: int) -> bool:
        """What rank 0's `is_running` returns at that call, counted from 1. This waits until it is known."""

    def take(self) -> Weights:
        """The weights of the task that is due, which the script now has to answer."""

    def answer(self, answer: ScriptAnswer, weights: Weights) -> None:
        """Answer the task that was taken. This returns once the script is free to change `weights`."""

    def log(self, values: dict[str, float], step: int | None) -> None:
        """Record numbers in the job's result."""

    def warn(self, message: str) -> None:
        """Add to the job's warnings. The text leaves the site."""

    def compare_table(self, shape: TableShape) -> None:
        """Have the server compare a table that the script has read with those of the other sites."""

    def load_state(self) -> SnapshotFile:
        """The state that this run of the script starts from. This waits until a task is due."""

    def save_state(self, state: SnapshotFile) -> None:
        """Hand over the state as the last task left it."""
