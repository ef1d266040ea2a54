"""A Hugging Face trainer whose `train` and `evaluate` answer the job's tasks."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length

from ...errors import Error
from ...workflow.pooling.parts import Pooled
from .. import api
from ..messages import ScriptTask
from ..model import FLModel, MetaKey
from ..session import ScriptSession
from ..trainers import random_state
from ..trainers.update_meta import update_meta
from .model_exchange import ModelExchange
from .options import PatchOptions
from .progress import TrainerProgress
from .training_round import TrainingRound

KEY = "hugging face trainer"  # in ccwf.client.state, and among the session's callbacks
_PATCH = "_ccwf_patch"  # the attribute of a trainer that holds its PatchedTrainer
# What `evaluate` returns beside the scores of the model.
_TIMINGS = ("_runtime", "_samples_per_second", "_steps_per_second", "_model_preparation_time")
_COUNTERS = ("epoch", "num_input_tokens_seen")
_LOST_OBJECTS = (
    "the trainer has started again, and its optimizer or schedule holds an object that cannot be kept in "
    "ccwf.client.state, so the model may differ from that of an undisturbed job"
)


def patch_trainer(trainer: Any, options: PatchOptions) -> None:
    if not isinstance(trainer, Trainer):
        raise Error(f"patch() takes a transformers.Trainer, not {type(trainer).__name__}")
    session = api.init()
    earlier: PatchedTrainer | None = getattr(trainer, _PATCH, None)
    if earlier is not None and earlier.session is session:
        if earlier.options != options:
            raise Error("this trainer is patched already, with other arguments")
        return
    if earlier is not None:
        raise Error("the script has started again, and needs a new Trainer. Make it in the script, not on import")
    if KEY in session.on_task:
        raise Error("a script can patch only one Trainer. Make it before the loop, and use it for every round")
    options.check(trainer)
    if trainer.args.process_index != 0:
        session.become_follower()
    setattr(trainer, _PATCH, PatchedTrainer(trainer, options, session))


@dataclass
class _OpenTask:
    """A task that the trainer has taken and not yet answered, alike at every rank."""

    task: ScriptTask
    params: dict[str, Any]
    metrics: dict[str, Any] = field(default_factory=dict)
    """The scores of the model that came with it."""
    first_calls: dict[str, int] = field(default_factory=dict)
    """For `train` and `evaluate`, the turn of the script's loop in which each was first called."""


class PatchedTrainer:
    """The replacement of one trainer's `train` and `evaluate`.

    Whichever of the two the script calls first takes the task and loads its model. The one that fits the task answers
    it. Until the script asks for the next task, both then do nothing.
    """

    def __init__(self, trainer: Any, options: PatchOptions, session: ScriptSession) -> None:
        self.options = options
        self.session = session
        self._trainer = trainer
        self._exchange = ModelExchange(trainer, options)
        self._own_train = trainer.train
        self._own_evaluate = trainer.evaluate
        self._open: _OpenTask | None = None
        self._answered_in_turn: int | None = None
        self._has_trained = False  # in this run of the script
        self._is_busy = False  # whether one of the trainer's own methods is running, which may call `evaluate`
        session.on_task[KEY] = self._expect_task
        session.takes_whole_models = True
        trainer.train = functools.wraps(trainer.train)(functools.partial(self.train))
        trainer.evaluate = functools.wraps(trainer.evaluate)(functools.partial(self.evaluate))
        trainer.add_callback(_HistoryCleaner())
        if options.stream_metrics and session.leads:
            trainer.add_callback(_LogRecorder(self))

    @functools.cached_property
    def progress(self) -> TrainerProgress:
        """Read once, since a script is started again whenever the job goes back to another state."""
        progress = TrainerProgress.read(self.session.state().get(KEY))
        self._exchange.put_back(progress.tensors)
        return progress

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **keywords: Any) -> Any:
        run = functools.partial(self._own_evaluate, eval_dataset, *arguments, **keywords)
        if self._is_busy:
            return run()
        if self._has_answered():
            return None
        current = self._take("evaluate")
        if current is None:  # the job is over, and the script scores a model for its own use
            with self._busy():
                return run()
        if current.task.kind == "submit_model":
            return self._submit_model()
        examples = _count(self._evaluation_data(eval_dataset))
        with self._busy(keep_generators=current.task.kind == "evaluate"):
            output = {} if examples == 0 else run()
        scores = {name: value for name, value in output.items() if not (name.endswith(_TIMINGS) or name in _COUNTERS)}
        current.metrics = scores | current.metrics
        if current.task.kind == "evaluate":
            self._answer(FLModel(metrics=current.metrics, meta={MetaKey.NUM_STEPS_CURRENT_ROUND: examples}))
        return output

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        current = None if self._has_answered() else self._take("train")
        if current is None or current.task.kind == "evaluate":
            return None
        if current.task.kind == "submit_model":
            return self._submit_model()
        progress = self.progress
        training = TrainingRound(self._trainer, self.options, progress, lambda: self._load(current))
        with self._busy(keep_generators=True):
            output = training.run(
                lambda checkpoint: self._own_train(checkpoint, *arguments, **keywords),
                resume_from_checkpoint,
                current.task.round,
                current.task.total_rounds,
            )
        if training.lost_objects and not self._has_trained:
            self.session.warn(_LOST_OBJECTS)
        self._has_trained = True
        params = self._exchange.outgoing(current.params)
        progress.names = list(params)
        progress.tensors = self._exchange.copy_trained()
        self.session.state()[KEY] = vars(progress)
        self._answer(FLModel(params=params, metrics=current.metrics, meta=self._meta(training)))
        return output

    def _expect_task(self) -> None:
        self._answered_in_turn = None

    def _has_answered(self) -> bool:
        return self._answered_in_turn == self.session.turn

    def _take(self, method: str) -> _OpenTask | None:
        """The open task, or else the next one with its model loaded. None once the job is over."""
        if self._open is None:
            received = self.session.receive(None)
            taken = None if received is None else _OpenTask(self.session.task(), dict(received.params or {}))
            [self._open] = broadcast_object_list([taken])
            if self._open is None:
                return None
            _ = self.progress  # which brings back the tensors that stay at the site, so it comes before the model
            self._load(self._open)
        if self._open.first_calls.setdefault(method, self.session.turn) != self.session.turn:
            task = self._open.task
            raise Error(f"the script's loop left {task.name} unanswered. It has to call trainer.{task.kind}() too")
        return self._open

    def _load(self, current: _OpenTask) -> None:
        if current.params:
            # Of the tensors that the updates leave out, the job's model has only the first values.
            personal = current.task.held_back if self.progress.tensors else ()
            for difference in self._exchange.load(current.params, personal):
                self.session.warn(f"{difference}. Those are not averaged")

    def _submit_model(self) -> None:
        """Send the model that this site last trained, in place of any that it has scored since."""
        self._exchange.put_back(self.progress.tensors)
        self._answer(FLModel(params=self._exchange.outgoing(self.progress.names)))

    def _answer(self, model: FLModel) -> None:
        self._open = None
        self._answered_in_turn = self.session.turn
        self.session.send(model, clear=True)

    def _meta(self, training: TrainingRound) -> dict[str, Any]:
        """The site's weight: the tokens of this round if the trainer counts them, and else its examples."""
        trainer = self._trainer
        args = trainer.args
        examples = training.steps * args.gradient_accumulation_steps * args.world_size
        if self.session.setting.counts_repeated_examples:
            examples *= args.per_device_train_batch_size
        else:
            examples *= args.train_batch_size
            examples = min(examples, _count(trainer.train_dataset) or examples)
        return update_meta(trainer.model, training.tokens or examples)

    def _evaluation_data(self, given: Any) -> Any:
        """What `evaluate(given)` scores the model on."""
        own = self._trainer.eval_dataset
        if given is None:
            return own
        return own[given] if isinstance(given, str) else given

    @contextmanager
    def _busy(self, keep_generators: bool = False) -> Iterator[None]:
        """With `keep_generators`, the script's random generators are afterwards as they were before.

        A site's first round starts from them, so it must not depend on how many models the site has scored. Later
        rounds go on from the generators in `progress`, which would make the script's own draws repeat themselves.
        """
        generators = random_state.capture() if keep_generators else None
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False
            if generators is not None:
                random_state.restore(generators)


class _HistoryCleaner(TrainerCallback):  # type: ignore[misc]
    """A callback that takes metrics such as `ccwf.AUC` out of the trainer's history, which is saved as JSON."""

    def on_log(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        for entry in state.log_history[-1:]:
            for name in [name for name, value in entry.items() if isinstance(value, Pooled)]:
                del entry[name]


class _LogRecorder(TrainerCallback):  # type: ignore[misc]
    """The callback of `stream_metrics`, which records the numbers that the trainer logs in the job's result."""

    def __init__(self, patched: PatchedTrainer) -> None:
        self._patched = patched
        self._earlier_steps = 0  # which the trainer's count lacks, if each round starts it again

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if not self._patched.options.restore_state:
            self._earlier_steps = self._patched.progress.steps_done

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **others: Any) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, Real) and math.isfinite(value)}
        # Until it trains, a trainer that has started again knows nothing of its earlier steps.
        step = max(self._earlier_steps + state.global_step, self._patched.progress.steps_done)
        self._patched.session.log(numbers, step)


def _count(data: Any) -> int | None:
    """The examples in a data set, or in a dict of several. None if that cannot be told."""
    parts = list(data.values()) if isinstance(data, dict) else [data]
    return sum(map(len, parts)) if all(map(has_length, parts)) else None
