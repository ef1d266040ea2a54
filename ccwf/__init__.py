"""Train and evaluate one model across sites that share neither data nor trust in a coordinator."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .admin.api import Admin, connect
    from .errors import ConfigError, Error, JobNotFound, JobStateError, NotAuthorized, Timeout, Unreachable
    from .protocol.events import (
        Evaluated,
        JobFinished,
        JobStarted,
        Logged,
        Notice,
        RoundFinished,
        SiteActive,
        Warned,
        WorkflowStarted,
    )
    from .report.result import JobResult
    from .simulation.simulate import simulate
    from .tensors.model import Model
    from .tensors.packed import Weights, to_torch
    from .workflow.client_controller import ClientSideController
    from .workflow.context import Context, Result
    from .workflow.executor import Executor
    from .workflow.grid import Grid, Message, Reply
    from .workflow.records import Checkpoint, Evaluations, Round, Score, StatusReport, Update
    from .workflow.server_controller import ServerSideController
    from .workflow.strategy import Strategy

__version__ = "0.2.0"

__all__ = [
    "Admin",
    "Checkpoint",
    "ClientSideController",
    "ConfigError",
    "Context",
    "Error",
    "Evaluated",
    "Evaluations",
    "Executor",
    "Grid",
    "JobFinished",
    "JobNotFound",
    "JobResult",
    "JobStarted",
    "JobStateError",
    "Logged",
    "Message",
    "Model",
    "NotAuthorized",
    "Notice",
    "Reply",
    "Result",
    "Round",
    "RoundFinished",
    "Score",
    "ServerSideController",
    "SiteActive",
    "StatusReport",
    "Strategy",
    "Timeout",
    "Unreachable",
    "Update",
    "Warned",
    "Weights",
    "WorkflowStarted",
    "connect",
    "simulate",
    "to_torch",
]

# Each name is imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "admin.api": ("Admin", "connect"),
    "errors": ("ConfigError", "Error", "JobNotFound", "JobStateError", "NotAuthorized", "Timeout", "Unreachable"),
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
    "tensors.model": ("Model",),
    "tensors.packed": ("Weights", "to_torch"),
    "workflow.client_controller": ("ClientSideController",),
    "workflow.context": ("Context", "Result"),
    "workflow.executor": ("Executor",),
    "workflow.grid": ("Grid", "Message", "Reply"),
    "workflow.records": ("Checkpoint", "Evaluations", "Round", "Score", "StatusReport", "Update"),
    "workflow.strategy": ("Strategy",),
    "workflow.server_controller": ("ServerSideController",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module 'ccwf' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
