"""What passes between the engine and the process that runs a job's code: a `Call` in, and an `Outcome` out."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from ..protocol.messages import FromCode, LogLine
from ..tensors.packed import Packed, Source
from ..tensors.patients.terms import PatientSumTerms
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.records import Score
from ..workflow.value_codec import NO_STATE
from .call_values import PackedValue

T = TypeVar("T")


class Task(StrEnum):
    """What a call asks for. The first four are the tasks that an `Executor` may offer, under these names."""

    TRAIN = "train"
    EVALUATE = "evaluate"
    MODEL = "model"
    SUBMIT_MODEL = "submit_model"
    CALL = "call"
    """Run any function of the job with a value, for a workflow's `call`."""
    CHECK_PACKAGES = "check_packages"
    """Fail unless the packages that the job `requires` are installed. None of its code is imported."""
    LOAD = "load"
    """Import the job's code, and say which tasks it offers."""
    FINISH = "finish"
    """Let the site's scripts run to their ends."""
    EXPORT = "export"
    """Write a result in the executor's own formats. Without a model, remove those files."""
    FREE_MEMORY = "free_memory"
    """Give the system the memory that was kept for the next round. None of the job's code is called."""


class Call(NamedTuple):
    """One piece of work for a job's code. It holds all that the work depends on, so any process can do it."""

    task: Task
    site: str
    workflow: int = 0
    round: int = 0
    model: Packed | None = None
    state: SnapshotFile = NO_STATE
    repeats_training: bool = False
    """Whether the call follows training in the same process that the job has thrown away."""
    turn: int = 0
    """How many calls of this task the site has made before in this round and view."""
    result: str = ""
    """For `EXPORT`, the name of the result."""
    function: str = ""
    """For `CALL`, the name of the function."""
    value: PackedValue | None = None
    """For `CALL`, what the function is given."""
    outputs: Mapping[str, Packed | None] = {}
    """Those of the earlier workflows, by their names. On the way to a process, None stands for one that it has kept."""
    has_deadline: bool = False
    """Whether the workflow may go on without the outcome if that is late."""
    of_workflow: bool = False
    """For `CALL`, whether the function is one of the workflow's `site_functions`."""
    private_sum: PatientSumTerms | None = None
    """For the `CALL` of a `private_sum`. The outcome's value is then the site's sum, which has no noise yet."""

    @property
    def is_of_a_workflow(self) -> bool:
        """False for the calls that concern the whole job, in which `workflow` means nothing."""
        return self.task not in (Task.LOAD, Task.CHECK_PACKAGES, Task.EXPORT, Task.FREE_MEMORY)

    @property
    def label(self) -> str:
        """What tells this call from the site's others in its round. The values that it logs carry it."""
        return f"{self.task} {self.turn}"


class SentOutputs:
    """The engine's record of the outputs that one process has been given, so that each crosses only once.

    The output of a workflow that has ended changes only by a resume, which starts new processes.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()

    def leave_out(self, calls: Sequence[Call]) -> list[Call]:
        """The calls of one request, with None for each output that the process has, or that an earlier call brings."""
        given = set(self._names)
        shortened = []
        for call in calls:
            if call.outputs:
                call = call._replace(
                    outputs={name: None if name in given else out for name, out in call.outputs.items()}
                )
                given.update(call.outputs)
            shortened.append(call)
        return shortened

    def note(self, calls: Sequence[Call]) -> None:
        """The process has answered that request."""
        self._names.update(name for call in calls for name in call.outputs)


class KeptOutputs:
    """The outputs that this process has been given. They need no copy, since the engine holds on to their memory."""

    def __init__(self) -> None:
        self._outputs: dict[str, Packed] = {}

    def complete(self, call: Call) -> Call:
        """Undo `SentOutputs.leave_out`. Give this each call of a request in order, whether or not it will be run."""
        if not call.outputs:
            return call
        self._outputs |= {name: output for name, output in call.outputs.items() if output is not None}
        return call._replace(outputs={name: self._outputs[name] for name in call.outputs})


class Outcome(NamedTuple):
    """What a call has produced."""

    model: Source | None = None
    """None for an update that is refused or has no examples."""
    score: Score = Score()
    value: PackedValue | None = None
    """For `CALL`, what the function has returned. It comes before `state`, since its arrays may be in a lent file."""
    state: SnapshotFile = NO_STATE
    offered: frozenset[str] = frozenset()
    """For `LOAD`, the tasks that the job's code offers."""
    error: str | None = None
    """Why the call failed, in words that may leave the site. The engine raises it as a `TaskError`."""
    difference: bool = False
    """Whether the job's code returned the update as a difference. `model` is whole all the same."""
    by_disk: bool = False
    """Whether the site's disk caused the `error`."""


class FromExecutor(Struct, Generic[T], frozen=True, array_like=True):
    """A message from an executor's process: a note, which may come at any time, or else the reply to a request."""

    note: FromCode | LogLine | None = None
    reply: T | None = None
