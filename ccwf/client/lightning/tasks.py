"""Answering the job's tasks from within a trainer's `validate` and `fit`."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...errors import Error
from ...tensors.arrays import is_torch
from ...tensors.packed import to_torch
from ..api import init
from ..model import FLModel, MetaKey
from ..session import ScriptSession
from ..trainers.update_meta import update_meta
from . import counts, progress
from .compatibility import check_compatibility, drop_weight_averages
from .kept import keep, kept
from .proximal import MU, ProximalTerm
from .randomness import Randomness
from .subsets import check_subsets

_ANSWERED = "answered"  # in place of a task's kind, for a `fit` whose task the `validate` before it has answered

_randomness: WeakKeyDictionary[ScriptSession, Randomness] = WeakKeyDictionary()  # one for all trainers of a script


class _Work(NamedTuple):
    """What one `validate` or `fit` has to do, as rank 0 tells the other ranks."""

    kind: str | None = None
    """The kind of the task, or None if there is none to answer."""
    is_new: bool = False
    """Whether this is the first call within its task."""
    round: int | None = None
    params: Mapping[str, Any] | None = None
    mu: float = 0


class TaskAnswerer:
    """A callback that loads the job's model into the module, and answers each task.

    `validate` scores the model, which answers the task evaluate. `fit` trains it, which answers train, and trains
    nothing in any other task. Either answers submit_model. Every rank runs the same hooks, and rank 0 talks to the job.
    """

    def __init__(self, rank: int = 0, load_state_dict_strict: bool = True, update_fit_loop: bool = True) -> None:
        super().__init__()
        session = init(rank)
        if rank != 0:
            session.become_follower()
        if session not in _randomness:
            _randomness[session] = Randomness(rank)
            _randomness[session].follow(session)
        self.metrics: dict[str, float] | None = None
        """The scores of the task's model, once `validate` has given them."""
        self._strict = load_state_dict_strict
        self._updates_limits = update_fit_loop
        self._work = _Work()
        self._received: FLModel | None = None  # at rank 0
        self._proximal: ProximalTerm | None = None
        self._answered_in_validate = False
        self._own_model: dict[str, Any] | None = None  # as the site last trained it
        self._round_limits: tuple[int, int] | None = None  # the epochs and steps of one round. Negative for no limit
        self._first_step: int | None = None  # of the training in this `fit`
        self._first_batch = 0
        self._train_batches: float | None = None  # the trainer's own limit, during a `fit` that must not train
        self._has_fitted = False
        self._has_trained = False

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Find out the task of a `validate` or `fit`, and wait for one if none is due."""
        self._work = _Work()
        if stage not in ("validate", "fit"):
            return
        check_compatibility(trainer)  # which may not have been through `patch`, or has the module's callbacks by now
        self._work = trainer.strategy.broadcast(self._next_work(stage) if trainer.is_global_zero else None, src=0)
        self._answered_in_validate = False
        if self._work.is_new:
            self.metrics = None
            _randomness[init()].rewind()
        if stage == "fit":
            self._prepare_fit(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._is_first_validation(trainer):
            drop_weight_averages(trainer)
            self._load(module)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not self._is_first_validation(trainer):
            return
        self.metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if self._work.kind == "evaluate":
            meta = {MetaKey.NUM_STEPS_CURRENT_ROUND: counts.validated_examples(trainer)}
            self._answer(FLModel(metrics=self.metrics, meta=meta))
            self._answered_in_validate = True

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        """Answer what the `validate` or `fit` has left open."""
        if self._work.kind == "submit_model":
            self._answer(FLModel(params=self._own_model or kept("model") or module.state_dict()))
        elif self._work.kind == "evaluate" and stage == "validate":  # Lightning calls no hooks if there are no batches
            self._answer(FLModel(meta={MetaKey.NUM_STEPS_CURRENT_ROUND: 0}))
        else:
            return
        self._answered_in_validate = stage == "validate"

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if not self._has_fitted:
            progress.restore_parts(trainer)
        self._has_fitted = True

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._work.kind == "train":
            self._load(module)
            self._first_step = trainer.global_step
            self._first_batch = trainer.fit_loop.total_batch_idx
            self._proximal = ProximalTerm(self._work.mu, trainer, module) if self._work.mu else None
            check_subsets(trainer, has_started_again=not self._has_trained)
            self._has_trained = True

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._proximal is not None:
            self._proximal.add_gradient(optimizer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._work.kind != "train":
            return
        if init().setting.counts_repeated_examples:
            count = trainer.global_step - self._first_step
        else:
            count = counts.trained_examples(trainer, trainer.fit_loop.total_batch_idx - self._first_batch)
        self._send_update(module, count)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self._train_batches is not None:
            trainer.limit_train_batches = self._train_batches
            self._train_batches = None
        if self._work.kind == "train":
            self._answer_without_training(trainer, module)
        elif self._first_step is None:
            return
        self._first_step = None
        self._prepare_next_round(trainer)
        progress.keep_progress(trainer)
        _randomness[init()].end_training(trainer)

    def _next_work(self, stage: str) -> _Work:
        session = init()
        if stage == "fit" and self._answered_in_validate and session.is_answered:
            return _Work(_ANSWERED)
        received = session.receive(None)
        if received is None:
            return _Work()
        is_new = received is not self._received
        self._received = received
        return _Work(session.task().kind, is_new, received.current_round, received.params, received.meta.get(MU, 0))

    def _prepare_fit(self, trainer: Any) -> None:
        if self._work.kind == "evaluate":
            raise Error(
                "the job asks for a model's scores, and the script calls trainer.fit(). "
                "Call trainer.validate() before it, or take that task from the executor's tasks"
            )
        if self._round_limits is None:
            self._round_limits = trainer.max_epochs, trainer.max_steps
            if progress.restore_counters(trainer):
                self._prepare_next_round(trainer)
        if self._work.kind in ("submit_model", _ANSWERED):
            self._train_batches = trainer.limit_train_batches
            trainer.limit_train_batches = 0

    def _prepare_next_round(self, trainer: Any) -> None:
        trainer.num_sanity_val_steps = 0
        trainer.should_stop = False  # early stopping ends a round, and not the job
        assert self._round_limits is not None
        epochs, steps = self._round_limits
        if self._updates_limits and epochs > 0:
            trainer.fit_loop.max_epochs = trainer.current_epoch + epochs
        if self._updates_limits and steps > 0:
            trainer.fit_loop.epoch_loop.max_steps = trainer.global_step + steps

    def _is_first_validation(self, trainer: Any) -> bool:
        """Whether this validation scores the task's model. Those within `fit` see a model that the site has changed."""
        return trainer.state.fn == "validate" and self._work.kind in ("train", "evaluate") and self.metrics is None

    def _load(self, module: Any) -> None:
        """Load the task's model. Where that lacks a tensor, the module gets the site's own."""
        if self._own_model is None and self._needs_own_model():
            self._own_model = kept("model") or _copy(module.state_dict())
        params = to_torch(self._work.params or {})
        names = module.state_dict().keys()
        if params and names.isdisjoint(params):
            name = next(iter(params))
            raise Error(
                f"the job's model and the module have no tensor in common: one has {name!r}, and the "
                f"other {next(iter(names), None)!r}. Build the job's first model from the LightningModule"
            )
        if not self._strict:
            params = (self._own_model or {}) | params
        module.load_state_dict(params, strict=self._strict)

    def _needs_own_model(self) -> bool:
        return not self._strict or "submit_model" in init().setting.tasks

    def _send_update(self, module: Any, count: int) -> None:
        params = module.state_dict()
        if self._needs_own_model():
            self._own_model = _copy(params)
            keep("model", self._own_model)
        self._answer(FLModel(params=params, metrics=self.metrics, meta=update_meta(module, count)))

    def _answer_without_training(self, trainer: Any, module: Any) -> None:
        """Lightning has returned at once. That is right at a site with no data, and would else go on for ever."""
        if trainer.limit_train_batches != 0 and trainer.num_training_batches != 0:
            raise Error(
                f"trainer.fit() has trained nothing in round {self._work.round}, since it has reached "
                f"max_epochs={trainer.max_epochs}, max_steps={trainer.max_steps} or its max_time. "
                "Raise that before each round"
            )
        self._load(module)
        self._send_update(module, 0)

    def _answer(self, answer: FLModel) -> None:
        init().send(answer, clear=False)  # the script may still read the model that it received
        self._work = _Work()
        self._received = self._proximal = None
        _randomness[init()].end_task()


def _copy(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.to("cpu", copy=True) if is_torch(value) else deepcopy(value) for name, value in state_dict.items()
    }
