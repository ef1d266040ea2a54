"""The base class of a job's learner. learners/loop.py calls it."""

import logging
from argparse import Namespace
from typing import Any, NoReturn

from ....client.model import FLModel
from .fl_context import FLContext, LearnerEngine, Signal, TaskHeaders, Workspace
from .utilities import get_obj_logger


class TaskExecutionError(Exception):
    """What a learner raises to fail its task. Its text is the job's own, and leaves a site as any exception's does."""


class ModelLearner:
    """Training code as a class. A subclass overrides `train`, `validate` and `get_model`, and maybe `initialize`.

    The attributes are set before `initialize`, and those of the task before each task.
    """

    STATE: Any = None

    site_name: str | None = None
    job_id: str | None = None
    workspace_root: str | None = None
    job_root: str | None = None
    app_root: str | None = None
    """A directory to write in, which also shows the files of the app."""
    workspace: Workspace | None = None
    args: Namespace | None = None
    engine: LearnerEngine | None = None
    fl_ctx: FLContext | None = None
    abort_signal: Signal | None = None
    shareable: TaskHeaders | None = None
    current_round: int = 0
    total_rounds: int = 0

    def __init__(self) -> None:
        self.logger: logging.Logger = get_obj_logger(self)

    @property
    def name(self) -> str:
        return type(self).__name__

    # For a subclass to override.

    def initialize(self) -> None:
        """Called before the first task."""

    def train(self, model: FLModel) -> FLModel | str | None:
        """Return the trained weights or their difference, or a `ReturnCode` to fail."""

    def validate(self, model: FLModel) -> FLModel | str | None:
        """Return the model's metrics. It is called before each `train` too."""

    def get_model(self, model_name: str) -> FLModel | str | None:
        """Return the site's own model, for cross-site evaluation."""

    def finalize(self) -> None:
        """Called after the last task."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Called with `START_RUN` once the learner is built, and with `END_RUN` after `finalize`."""

    def configure(self, model: FLModel) -> None:
        """Never called, since no workflow that ccwf runs sends that task."""

    def abort(self) -> None:
        """Never called, since ccwf ends the processes of a job that is aborted."""

    # For a subclass to call.

    def is_aborted(self) -> bool:
        return self.abort_signal is not None and self.abort_signal.triggered

    def get_shareable_header(self, key: str, default: Any = None) -> Any:
        return default if self.shareable is None else self.shareable.get_header(key, default)

    def get_context_prop(self, key: str, default: Any = None) -> Any:
        return default if self.fl_ctx is None else self.fl_ctx.get_prop(key, default)

    def get_component(self, component_id: str) -> Any:
        return None if self.engine is None else self.engine.get_component(component_id)

    def stop_task(self, reason: str) -> NoReturn:
        raise TaskExecutionError(reason)

    panic = stop_task

    def system_panic(self, reason: str, fl_ctx: object = None) -> NoReturn:
        self.stop_task(reason)

    def event(self, event_type: str, fl_ctx: object = None) -> None:
        """Do nothing, since no component that could listen runs on ccwf."""

    fire_event = event

    def debug(self, msg: object) -> None:
        self.log_debug(self.fl_ctx, msg)

    def info(self, msg: object) -> None:
        self.log_info(self.fl_ctx, msg)

    def warning(self, msg: object) -> None:
        self.log_warning(self.fl_ctx, msg)

    def error(self, msg: object) -> None:
        self.log_error(self.fl_ctx, msg)

    def critical(self, msg: object) -> None:
        self.log_critical(self.fl_ctx, msg)

    def exception(self, msg: object) -> None:
        self.log_exception(self.fl_ctx, msg)

    def log_debug(self, fl_ctx: object, msg: object, fire_event: bool = False) -> None:
        get_obj_logger(self).debug(msg)

    def log_info(self, fl_ctx: object, msg: object, fire_event: bool = False) -> None:
        get_obj_logger(self).info(msg)

    def log_warning(self, fl_ctx: object, msg: object, fire_event: bool = False) -> None:
        get_obj_logger(self).warning(msg)

    def log_error(self, fl_ctx: object, msg: object, fire_event: bool = False) -> None:
        get_obj_logger(self).error(msg)

    def log_critical(self, fl_ctx: object, msg: object, fire_event: bool = False) -> None:
        get_obj_logger(self).critical(msg)

    def log_exception(self, fl_ctx: object, msg: object, fire_event: bool = False) -> None:
        get_obj_logger(self).exception(msg)
