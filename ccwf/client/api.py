"""The functions that a script calls.

Each accepts a `ctx` and ignores it, since a process has one session. Scripts written for other frameworks pass one.
"""

import atexit
import os
import sys
from typing import Any

from ..errors import Error
from .model import FLModel, MetaKey
from .script_state import ScriptState
from .session import ScriptSession
from .socket_link import SocketLink, find_executor

_executor = find_executor()
_session: ScriptSession | None = None

state = ScriptState(lambda: init().state())


def attach(session: ScriptSession | None) -> None:
    """Make `session` the one that this module's functions use."""
    global _session
    _session = session


def init(rank: str | int | None = None, config_file: str | None = None) -> ScriptSession:
    """Join the job. In a command, `rank` defaults to $RANK, and only rank 0 is given tasks."""
    if _session is None and _executor is not None:
        directory, setting = _executor
        if rank is None:  # the processes that Lightning starts by itself have only LOCAL_RANK
            rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))
            if rank == "-1":  # which PyTorch's tools set in a process that is not distributed
                rank = 0
        session = ScriptSession(setting, SocketLink(directory), leads=str(rank) == "0")
        attach(session)
        atexit.register(_finish_at_exit, session)
    if _session is None:
        raise Error(
            "this script gets its model from a job, and none is running it. Name it in job.yaml, "
            "as in 'executor: {script: train.py}', and run 'ccwf simulate' on that folder"
        )
    return _session


def _finish_at_exit(session: ScriptSession) -> None:
    try:
        session.save_state()
        session.release_other_ranks()
    except Error as error:
        sys.excepthook(type(error), error, error.__traceback__)  # the hook of `find_executor` tells the executor
        sys.stdout.flush()
        os._exit(1)  # an exception here would leave the exit code at 0


def is_running(ctx: object = None) -> bool:
    """Wait for the next task. False if the job ends first. Every rank gets the answer of rank 0."""
    return init().is_running()


def receive(timeout: float | None = None, ctx: object = None) -> FLModel | None:
    """The task's model, and the same one again until `send`. None if the job ends or `timeout` passes first."""
    return init().receive(timeout)


def send(model: FLModel, clear_cache: bool = True, ctx: object = None) -> None:
    """Answer the task. `clear_cache` sets `params` to None, in `model` and in the one that was received."""
    if sys.modules["ccwf.client"].state is not state:
        raise Error("ccwf.client.state was replaced, and would not be saved. Set its keys, or call its update()")
    init().send(model, clear_cache)


def is_train(ctx: object = None) -> bool:
    return init().task().kind == "train"


def is_evaluate(ctx: object = None) -> bool:
    return init().task().kind == "evaluate"


def is_submit_model(ctx: object = None) -> bool:
    return init().task().kind == "submit_model"


def get_task_name(ctx: object = None) -> str:
    return init().task().name


def get_site_name(ctx: object = None) -> str:
    return init().setting.site


def get_job_id(ctx: object = None) -> str:
    return init().setting.job_id


def system_info(ctx: object = None) -> dict[str, Any]:
    job = init().setting
    return {MetaKey.SITE_NAME: job.site, MetaKey.JOB_ID: job.job_id, "sites": list(job.sites), "job_seed": job.job_seed}


def log(
    key: str, value: Any, data_type: object = None, ctx: object = None, *, step: int | None = None, **details: object
) -> None:
    """Record a number in the job's result, or each number of a list, dict or array. `global_step` is `step` too."""
    init().log({key: value}, details.get("global_step") if step is None else step)


def shutdown(ctx: object = None) -> None:
    """This run of the script takes no more tasks."""
    init().stop()
