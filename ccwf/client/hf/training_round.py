"""One round's training: a call of the trainer's own `train` that resumes where the last round stopped.

The rounds of a site are thus one training run, with one schedule and one pass after another through its data.
"""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint, has_length
from transformers.training_args import ParallelMode

from ...errors import Error
from ..trainers.learning_rates import RateWatch
from .options import PatchOptions
from .progress import TrainerProgress


class TrainingRound(TrainerCallback):  # type: ignore[misc]
    """One round of a trainer, and the callback that begins and ends it.

    `load_model` puts the round's model into the trainer again, where `train` has replaced it.
    """

    def __init__(
        self, trainer: Any, options: PatchOptions, progress: TrainerProgress, load_model: Callable[[], None]
    ) -> None:
        self.steps = 0
        """How many steps of the optimizer it has taken."""
        self.tokens = 0
        """How many tokens it has seen, if the trainer counts them."""
        self.lost_objects = False
        """Whether the state of the optimizer or the schedule holds an object that `progress` could not keep."""
        self._trainer = trainer
        self._options = options
        self._progress = progress
        self._load_model = load_model
        self._reloads_model = trainer.model_init is not None
        self._planned_steps = self._steps_per_round()
        self._rate_watch = RateWatch()
        self._first_step = 0
        self._first_token = 0

    def run(self, train: Callable[..., Any], checkpoint: Any, round: int, total_rounds: int) -> Any:
        """Train, and return what `train` returns. `checkpoint` is the script's `resume_from_checkpoint`."""
        trainer = self._trainer
        progress = self._progress
        if self._planned_steps == 0:
            return None
        with ExitStack() as stack:
            if progress.trainer_state:
                checkpoint = stack.enter_context(self._resumed_from_progress())
            elif checkpoint:
                self._reloads_model = True
            if not self._options.restore_state:
                trainer.optimizer = trainer.lr_scheduler = None
            if _ranks_would_train_apart(trainer):
                # An `evaluate` before the first `train` marks the model as prepared, without DDP. Have that done again.
                trainer.model._is_accelerate_prepared = False
                trainer.model_wrapped = trainer.model
            max_steps = self._length_of_schedule(checkpoint, round, total_rounds)
            stack.enter_context(_replaced(trainer.args, "max_steps", max_steps))
            # This callback comes first, so that the others find the round's model and optimizer.
            trainer.callback_handler.callbacks.insert(0, self)
            stack.callback(trainer.remove_callback, self)
            progress.restore_generators(trainer.args.process_index)  # the order of the data follows from their seed
            output = train(checkpoint)
        self._rate_watch.warn_if_all_zero()
        progress.steps_done += self.steps
        progress.keep_generators()
        if self._options.restore_state:
            progress.keep_optimization(trainer)
        return output

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if _ranks_would_train_apart(self._trainer):
            raise Error("the Trainer runs as several ranks without DDP, so rank 0 would send only its own training")
        if self._reloads_model:
            self._load_model()
        self._progress.restore_optimization(self._trainer, self._note_lost_object)
        self._first_step = state.global_step
        self._first_token = state.num_input_tokens_seen

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._rate_watch.note_step(self._trainer.optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.steps = state.global_step - self._first_step
        self.tokens = state.num_input_tokens_seen - self._first_token
        if self.steps >= self._planned_steps:
            control.should_training_stop = True

    def _note_lost_object(self) -> None:
        self.lost_objects = True

    def _steps_per_round(self) -> int:
        """0 at a site that has no batch to train on."""
        trainer = self._trainer
        options = self._options
        if has_length(trainer.train_dataset) and len(trainer.train_dataset) == 0:
            return 0
        if options.steps is not None:
            return int(float(options.steps))
        if options.epochs is None and trainer.args.max_steps > 0:
            return int(trainer.args.max_steps)
        batches = trainer.get_train_dataloader()
        if not has_length(batches):
            raise Error("the training data has no length, so a round cannot be in epochs. Give patch() local_steps")
        epochs = float(trainer.args.num_train_epochs if options.epochs is None else options.epochs)
        steps_per_epoch: int = math.ceil(len(batches) / trainer.args.gradient_accumulation_steps)
        return math.ceil(epochs * steps_per_epoch)

    def _length_of_schedule(self, checkpoint: Any, round: int, total_rounds: int) -> int:
        """The steps of all the workflow's rounds, or more if the site has trained before this workflow."""
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self._trainer.args.output_dir)
        done: int = json.loads(Path(checkpoint, TRAINER_STATE_NAME).read_bytes())["global_step"] if checkpoint else 0
        steps = self._planned_steps
        if not self._options.restore_state:
            return done + steps
        return max(steps * total_rounds, done + steps * max(total_rounds - round, 1))

    @contextmanager
    def _resumed_from_progress(self) -> Iterator[str]:
        """Yield a checkpoint that holds only the trainer's counts, from which it finds its place in the data.

        The trainer has no public way to resume without a model's files, or to take its generators from memory. So its
        two methods that read those are replaced meanwhile.
        """
        trainer = self._trainer

        def restore_generators(checkpoint: str) -> None:
            self._progress.restore_generators(trainer.args.process_index)

        with (
            tempfile.TemporaryDirectory() as checkpoint,
            _replaced(trainer, "_load_from_checkpoint", lambda *arguments, **keywords: None),
            _replaced(trainer, "_load_rng_state", restore_generators),
        ):
            Path(checkpoint, TRAINER_STATE_NAME).write_text(self._progress.trainer_state)
            yield checkpoint


def _ranks_would_train_apart(trainer: Any) -> bool:
    if trainer.args.parallel_mode != ParallelMode.DISTRIBUTED or trainer.args.world_size == 1:
        return False
    return not any(isinstance(module, DistributedDataParallel) for module in trainer.model_wrapped.modules())


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
