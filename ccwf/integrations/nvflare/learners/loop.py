"""The script that runs a learner: a loop over `ccwf.client`, so that all rules for scripts hold for learners too."""

import functools
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ....client import api, tracking
from ....client.model import FLModel, MetaKey
from ....errors import Error
from ..persistors import build_class
from ..provided.client_extras import named_metrics
from ..provided.constants import AppConstants, EventType, FLContextKey, ReturnCode, ValidateType
from ..provided.fl_context import FLContext, LearnerEngine, Signal, TaskHeaders, Workspace
from ..provided.model_learner import ModelLearner


def run_learner(
    *,
    learner_id: str,
    classes: Mapping[str, dict[str, Any]],
    writers: Mapping[str, str],
    app: Path,
    workdir: Path,
    fill: Callable[[str], str],
) -> None:
    """Build the learner, and have it answer the site's tasks.

    `classes` has the job's own components by id, and `writers` the name of ccwf's writer for each tracker's component.
    """

    @functools.cache
    def get_component(id: str) -> Any:
        if id in writers:
            return getattr(tracking, writers[id])()
        return build_class(classes[id], fill) if id in classes else None

    learner = get_component(learner_id)
    if not isinstance(learner, ModelLearner):
        raise Error(f"the component {learner_id!r} is a {type(learner).__name__}, which is no ModelLearner")
    context = _set_up(learner, LearnerEngine(_workspace(app, workdir), get_component))
    learner.handle_event(EventType.START_RUN, context)
    initialized = False
    while (model := api.receive()) is not None:
        _enter_task(learner, context, model)
        if not initialized:
            learner.initialize()
            initialized = True
        api.send(_answer(learner, model))
    if initialized:
        learner.finalize()
    learner.handle_event(EventType.END_RUN, context)


def _workspace(app: Path, workdir: Path) -> Workspace:
    """Learners write to the app's directory, and read from it. The job's files are read-only, so they are linked."""
    app_root = workdir / f"app_{api.get_site_name()}"
    app_root.mkdir(parents=True, exist_ok=True)
    for entry in app.iterdir():
        link = app_root / entry.name
        if link.is_symlink():
            link.unlink()
        if not link.exists():
            link.symlink_to(entry)
    return Workspace(str(workdir), str(app_root))


def _set_up(learner: ModelLearner, engine: LearnerEngine) -> FLContext:
    workspace = engine.workspace
    learner.engine = engine
    learner.workspace = workspace
    learner.site_name = api.get_site_name()
    learner.job_id = api.get_job_id()
    learner.workspace_root = learner.job_root = workspace.root_dir
    learner.app_root = workspace.app_dir
    learner.abort_signal = Signal()
    arguments = Namespace(workspace=workspace.root_dir, client_name=learner.site_name, job_id=learner.job_id)
    learner.args = learner.args or arguments  # many learners keep their own settings under this name
    props = {
        FLContextKey.APP_ROOT: workspace.app_dir,
        FLContextKey.ARGS: arguments,
        FLContextKey.CLIENT_NAME: learner.site_name,
        FLContextKey.CURRENT_RUN: learner.job_id,
        FLContextKey.WORKSPACE_OBJECT: workspace,
        FLContextKey.WORKSPACE_ROOT: workspace.root_dir,
    }
    learner.fl_ctx = FLContext(engine, props)
    return learner.fl_ctx


def _enter_task(learner: ModelLearner, context: FLContext, model: FLModel) -> None:
    learner.current_round = model.current_round or 0
    learner.total_rounds = model.total_rounds or 0
    headers = TaskHeaders(
        {AppConstants.CURRENT_ROUND: model.current_round, AppConstants.NUM_ROUNDS: model.total_rounds}
    )
    if api.is_submit_model():
        headers[AppConstants.SUBMIT_MODEL_NAME] = model.meta[MetaKey.SUBMIT_MODEL_NAME]
    else:
        why = ValidateType.BEFORE_TRAIN_VALIDATE if api.is_train() else ValidateType.MODEL_VALIDATE
        headers[AppConstants.VALIDATE_TYPE] = model.meta[MetaKey.VALIDATE_TYPE] = why
    learner.shareable = headers
    context.set_prop(FLContextKey.TASK_NAME, api.get_task_name())


def _answer(learner: ModelLearner, model: FLModel) -> FLModel:
    """The learner's answer to the task, in a new `FLModel`, since sending empties that."""
    if api.is_submit_model():
        own = _checked(learner, "get_model", learner.get_model(model.meta[MetaKey.SUBMIT_MODEL_NAME]))
        return FLModel(own.params_type, own.params, meta=own.meta)
    scored = learner.validate(model)
    if api.is_evaluate():
        scored = _checked(learner, "validate", scored)
        return FLModel(metrics=scored.metrics, meta=scored.meta)
    if isinstance(scored, str):
        api.init().warn(f"{learner.name}.validate returned {_code(scored)} before training, so that round has no score")
    metrics = scored.metrics if isinstance(scored, FLModel) else None
    update = _checked(learner, "train", learner.train(model))
    meta = dict(update.meta)
    in_meta = meta.pop(MetaKey.INITIAL_METRICS, None)
    metrics = metrics or (update.metrics if in_meta is None else named_metrics(in_meta))
    return FLModel(update.params_type, update.params, update.optimizer_params, metrics, meta=meta)


def _checked(learner: ModelLearner, method: str, returned: object) -> FLModel:
    if isinstance(returned, FLModel):
        return returned
    what = _code(returned) if isinstance(returned, str) else type(returned).__name__
    raise Error(f"{learner.name}.{method} returned {what}, and not an FLModel")


def _code(text: str) -> str:
    """A return code as a message may name it. Any other text is the job's own, and could hold a site's data."""
    return text if text.isupper() and hasattr(ReturnCode, text) else "a text"
