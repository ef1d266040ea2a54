"""Train and evaluate one model across sites that share neither data nor trust in a coordinator."""

from importlib import import_module
from typing import TYPE_CHECKING

from .version import __version__ as __version__

if TYPE_CHECKING:  # the public names for type checkers and editors, which read `as` as an export
    from .admin.api import Admin as Admin
    from .admin.api import connect as connect
    from .errors import ConfigError as ConfigError
    from .errors import Error as Error
    from .errors import JobNotFound as JobNotFound
    from .errors import JobStateError as JobStateError
    from .errors import NotAuthorized as NotAuthorized
    from .errors import Timeout as Timeout
    from .errors import Unreachable as Unreachable
    from .integrations.tracking import track as track
    from .protocol.events import Evaluated as Evaluated
    from .protocol.events import JobFinished as JobFinished
    from .protocol.events import JobStarted as JobStarted
    from .protocol.events import Logged as Logged
    from .protocol.events import Notice as Notice
    from .protocol.events import RoundFinished as RoundFinished
    from .protocol.events import SiteActive as SiteActive
    from .protocol.events import Warned as Warned
    from .protocol.events import WorkflowStarted as WorkflowStarted
    from .report.result import JobResult as JobResult
    from .simulation.simulate import simulate as simulate
    from .simulation.stopping import stop_simulation as stop_simulation
    from .tensors.model import Model as Model
    from .tensors.packed import Weights as Weights
    from .tensors.packed import to_torch as to_torch
    from .training.client import TrainingClient as TrainingClient
    from .training.per_example import per_example_gradients as per_example_gradients
    from .training.settings import Training as Training
    from .workflow.client_controller import ClientSideController as ClientSideController
    from .workflow.context import Context as Context
    from .workflow.context import Result as Result
    from .workflow.executor import Executor as Executor
    from .workflow.grid import Grid as Grid
    from .workflow.grid import Message as Message
    from .workflow.grid import Reply as Reply
    from .workflow.pooling.reported import AUC as AUC
    from .workflow.pooling.reported import Mean as Mean
    from .workflow.pooling.reported import Sum as Sum
    from .workflow.privacy import PrivacyCost as PrivacyCost
    from .workflow.records import Checkpoint as Checkpoint
    from .workflow.records import Evaluations as Evaluations
    from .workflow.records import Round as Round
    from .workflow.records import Score as Score
    from .workflow.records import StatusReport as StatusReport
    from .workflow.records import Total as Total
    from .workflow.records import Update as Update
    from .workflow.server_controller import ServerSideController as ServerSideController
    from .workflow.strategy import Strategy as Strategy

# The same names at run time. Each is imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "admin.api": ("Admin", "connect"),
    "errors": ("ConfigError", "Error", "JobNotFound", "JobStateError", "NotAuthorized", "Timeout", "Unreachable"),
    "integrations.tracking": ("track",),
    "protocol.events": (
        "Evaluated",
        "JobFinished",
        "JobStarted",
        "Logged",
        "Notice",
        "RoundFinished",
        "SiteActive",
        "Warned",
        "WorkflowStarted",
    ),
    "report.result": ("JobResult",),
    "simulation.simulate": ("simulate",),
    "simulation.stopping": ("stop_simulation",),
    "tensors.model": ("Model",),
    "tensors.packed": ("Weights", "to_torch"),
    "training.client": ("TrainingClient",),
    "training.per_example": ("per_example_gradients",),
    "training.settings": ("Training",),
    "workflow.client_controller": ("ClientSideController",),
    "workflow.context": ("Context", "Result"),
    "workflow.executor": ("Executor",),
    "workflow.grid": ("Grid", "Message", "Reply"),
    "workflow.pooling.reported": ("AUC", "Mean", "Sum"),
    "workflow.privacy": ("PrivacyCost",),
    "workflow.records": ("Checkpoint", "Evaluations", "Round", "Score", "StatusReport", "Total", "Update"),
    "workflow.strategy": ("Strategy",),
    "workflow.server_controller": ("ServerSideController",),
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module 'ccwf' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
