"""Random numbers that do not depend on restarts, nor on the tasks that come between two rounds of training."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..session import ScriptSession
from ..trainers import random_state
from .kept import KEY, keep, kept


class Randomness:
    """The random generators of one rank: the global ones, and those of its training data's loaders.

    Each task starts them where the last training left them. In a script that only trains and never starts again, that
    changes nothing. A script that seeds them within its loop has the last word.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._start: dict[str, Any] | None = None  # where the next task starts them
        self._of_loaders: list[torch.Generator] = []
        self._rewind_is_due = True
        self._may_draw_on = False  # whether what the script draws from now on still belongs to a training

    def follow(self, session: ScriptSession) -> None:
        session.on_task[KEY] = self.rewind
        session.before_saving[KEY] = self._catch_up

    def rewind(self) -> None:
        """Set the generators for a task that begins. Further calls within that task do nothing."""
        if not self._rewind_is_due:
            return
        self._rewind_is_due = False
        if self._start is None:
            ranks = kept("random") or []
            self._start = ranks[self._rank] if self._rank < len(ranks) else self._capture()
            self._of_loaders = _generators_with_seeds(self._start["loaders"])
        random_state.restore(self._start["global"])
        for generator in self._of_loaders:
            if (state := self._start["loaders"].get(generator.initial_seed())) is not None:
                generator.set_state(state)

    def end_task(self) -> None:
        self._rewind_is_due = True

    def end_training(self, trainer: Any) -> None:
        """Keep the generators of all ranks. Every rank calls this."""
        self._of_loaders = list(_generators_in(trainer.train_dataloader))
        self._start = self._capture()
        keep("random", [trainer.strategy.broadcast(self._start, src=rank) for rank in range(trainer.world_size)])
        self._may_draw_on = trainer.world_size == 1  # several ranks may not meet again before the state is saved
        self.end_task()

    def _catch_up(self) -> None:
        """Include what the script has drawn since its `fit`, as for a `test`."""
        if self._may_draw_on:
            self._start = self._capture()
            keep("random", [self._start])
        self._may_draw_on = False

    def _capture(self) -> dict[str, Any]:
        loaders = {generator.initial_seed(): generator.get_state() for generator in self._of_loaders}
        return {"global": random_state.capture(), "loaders": loaders}


def _generators_in(value: object) -> Iterator[torch.Generator]:
    """The generators of a data loader and its samplers, or of each loader in a list or dict."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _generators_in(item)
    elif isinstance(value, DataLoader):
        for owner in (value, value.sampler, value.batch_sampler, getattr(value.batch_sampler, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
                yield generator


def _generators_with_seeds(seeds: Mapping[int, object]) -> list[torch.Generator]:
    """Find the loaders' generators in a script that has started again, and has not shown its loaders yet.

    Those that exist before its first task are the ones that last from round to round. One that is made later is made
    anew in each round, and must start from its seed as it always did.
    """
    if not seeds:
        return []
    found = {id(value): value for value in gc.get_referents(*gc.get_objects()) if type(value) is torch.Generator}
    return [value for value in found.values() if value.initial_seed() in seeds and value is not torch.default_generator]
