"""The part of NVFlare's context that a learner can use without NVFlare's engine."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .constants import FLContextKey


@dataclass(frozen=True)
class Workspace:
    """A site's directories for one job, by NVFlare's names. The methods take a job's id, and need none."""

    root_dir: str
    app_dir: str

    def get_root_dir(self) -> str:
        return self.root_dir

    def get_run_dir(self, job_id: object = None) -> str:
        return self.root_dir

    get_result_root = get_log_root = get_run_dir

    def get_app_dir(self, job_id: object = None) -> str:
        return self.app_dir

    def get_app_config_dir(self, job_id: object = None) -> str:
        return os.path.join(self.app_dir, "config")  # noqa: PTH118

    def get_app_custom_dir(self, job_id: object = None) -> str:
        return os.path.join(self.app_dir, "custom")  # noqa: PTH118


@dataclass(frozen=True)
class LearnerEngine:
    """What a learner gets as `engine`: the workspace and the other components."""

    workspace: Workspace
    get_component: Callable[[str], Any]

    def get_workspace(self) -> Workspace:
        return self.workspace


class FLContext:
    """A learner's `fl_ctx`: its site, its job, and properties that last as long as the learner."""

    def __init__(self, engine: LearnerEngine | None = None, props: dict[str, Any] | None = None) -> None:
        self._engine = engine
        self._props = props or {}

    def get_prop(self, key: str, default: Any = None) -> Any:
        return self._props.get(key, default)

    def set_prop(self, key: str, value: Any, private: bool = True, sticky: bool = True) -> bool:
        self._props[key] = value
        return True

    def get_engine(self) -> LearnerEngine | None:
        return self._engine

    def get_workspace(self) -> Any:
        return self.get_prop(FLContextKey.WORKSPACE_OBJECT)

    def get_identity_name(self, default: str = "") -> Any:
        return self.get_prop(FLContextKey.CLIENT_NAME, default)

    def get_job_id(self, default: str | None = None) -> Any:
        return self.get_prop(FLContextKey.CURRENT_RUN, default)

    get_run_number = get_job_id


class TaskHeaders(dict[str, Any]):
    """What a learner gets as `shareable`: the headers of its task, such as the round."""

    def get_header(self, key: str, default: Any = None) -> Any:
        return self.get(key, default)


class Signal:
    """A learner's `abort_signal`. ccwf never triggers it, since it ends the processes of a job that is aborted."""

    triggered = False
