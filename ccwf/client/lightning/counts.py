"""How many examples a trainer has worked on: the weight of its answer, which a site's `min_examples` also reads."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader


def trained_examples(trainer: Any, batches: int) -> int:
    """The examples in that many training batches at each rank. One that came in several epochs counts once."""
    batches = min(batches, trainer.num_training_batches)
    return sum(_examples(loader, batches, trainer.world_size) for loader in trainer.fit_loop._combined_loader.flattened)


def validated_examples(trainer: Any) -> int:
    """The examples of the `validate` that is ending."""
    loop = trainer.validate_loop
    loaders = loop._combined_loader.flattened
    # A loader with no length has infinitely many batches, until it ends.
    batches = [min(limit, loop.batch_progress.current.completed) for limit in trainer.num_val_batches]
    return sum(_examples(loader, count, trainer.world_size) for loader, count in zip(loaders, batches, strict=True))


def _examples(loader: object, batches: int, ranks: int) -> int:
    """Where a loader does not tell the size of its batches, each counts as one example."""
    if not isinstance(loader, DataLoader):
        return min(batches, len(loader)) if isinstance(loader, Sized) else batches
    bounds = [batches * (loader.batch_size or 1) * ranks]
    if isinstance(loader.dataset, Sized):
        bounds.append(len(loader.dataset))
    if isinstance(loader.sampler, Sized):
        bounds.append(len(loader.sampler) * ranks)
    return min(bounds)
