"""The arguments of `patch`, and the trainers that it cannot serve."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ...errors import Error


@dataclass(frozen=True, kw_only=True)
class PatchOptions:
    """The arguments of `patch`, which are checked as this is made."""

    restore_state: bool
    """Whether the optimizer, the schedule and the order of the data go on from round to round."""
    strict: bool
    """Whether the job's model and the trainer's must have the same tensors."""
    scope: str
    """What is exchanged: the whole `model`, a PEFT `adapter`, or with `auto` whichever the job's model is."""
    prefix: str
    """What the names of the job's tensors have in front of the trainer's."""
    epochs: float | None
    steps: float | None
    """With `epochs`, the length of a round. If neither is given, the trainer's arguments give it."""
    stream_metrics: bool
    """Whether all that the trainer logs is recorded in the job's result."""

    def __post_init__(self) -> None:
        if self.scope not in ("auto", "model", "adapter"):
            raise Error(f"params_scope must be 'auto', 'model' or 'adapter', not {self.scope!r}")
        if self.epochs is not None and self.steps is not None:
            raise Error("patch() takes local_epochs or local_steps, not both")
        if self.epochs is not None and not 0 < _number(self.epochs) < math.inf:
            raise Error(f"local_epochs must be a number above 0, not {self.epochs!r}")
        if self.steps is not None and not 1 <= _number(self.steps) < math.inf:
            raise Error(f"local_steps must be a number of 1 or more, not {self.steps!r}")

    def check(self, trainer: Any) -> None:
        """Refuse a trainer that would fail later, or would send something other than what it has trained."""
        args = trainer.args
        if args.deepspeed or args.fsdp or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise Error("patch() does not support DeepSpeed or FSDP, since no rank then holds the whole model. Use DDP")
        if args.load_best_model_at_end:
            raise Error(
                "load_best_model_at_end would send a model of an earlier round as this round's update. "
                "Leave it out, and let the workflow's key_metric choose the best model"
            )
        for flag, dtype in (("fp16_full_eval", "torch.float16"), ("bf16_full_eval", "torch.bfloat16")):
            if getattr(args, flag) and any(str(weight.dtype) != dtype for weight in trainer.model.parameters()):
                raise Error(
                    f"{flag} casts the model for good, so rounds after a score would train in {dtype}. Leave it out"
                )
        if not self.restore_state and (trainer.optimizer is not None or trainer.lr_scheduler is not None):
            raise Error(
                "restore_state=False needs a new optimizer and schedule for each round, so the Trainer has to make "
                "them. Do not give it `optimizers`"
            )
        if self.scope == "adapter" and not has_adapter(trainer.model):
            raise Error("params_scope='adapter' needs a model with a PEFT adapter, and the trainer's has none")
        if args.world_size == 1 and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise Error(
                "the script runs as several ranks, but its Trainer is not distributed. "
                "Without GPUs, it needs TrainingArguments(use_cpu=True)"
            )


def has_adapter(model: Any) -> bool:
    """Whether it is a `PeftModel`, or a model of transformers to which an adapter was added."""
    return bool(getattr(model, "peft_config", None))


def _number(value: Any) -> float:
    """NaN, which is within no bounds, for what is no number. Text counts, as it comes from a command line."""
    try:
        return float(value) if isinstance(value, Real | str) else math.nan
    except ValueError:
        return math.nan
