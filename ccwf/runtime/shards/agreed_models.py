"""The models that every site has made for itself, and that the sites have found to be the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from ...codec import encode
from ...storage.recovery_files import Point
from ...tensors.frozen.split_model import SplitModel, changing_part
from ...tensors.model import model_of
from ...tensors.packed import Packed


def model_digest(model: Packed) -> bytes:
    """The BLAKE3 of a model's description and bytes. A frozen part enters by its own digest."""
    digest = blake3(encode((model.layout.tensors, model.digest if isinstance(model, SplitModel) else None)))
    digest.update(changing_part(model).data.data)
    return digest.digest()


class AgreedModels:
    """The model and the strategy's state of this site's latest shared round, by their digests.

    A message with a checkpoint names its models by these digests. A site that has them writes its own, and fetches
    nothing. It outlasts a view, so that the same holds for a recovery, and for the result at the end of a workflow.
    """

    def __init__(self) -> None:
        self._models: dict[bytes, Packed] = {}
        self._stored: dict[Point, list[bytes | None]] = {}

    def replace(self, models: Mapping[bytes, Packed]) -> None:
        """Hold these models, and let go of the earlier ones."""
        self._models = dict(models)

    def digests_of(self, models: Sequence[Packed]) -> list[bytes | None]:
        """Each model's digest, or None for one that was not agreed on."""
        return [next((digest for digest, own in self._models.items() if own is model), None) for model in models]

    def own_where_possible(self, offered: Sequence[Any], digests: Sequence[bytes | None]) -> list[Any]:
        """The models that a peer offers, with this site's own in the place of each that it has."""
        pairs = zip(offered, digests or [None] * len(offered), strict=True)
        return [model_of(self._models[digest]) if digest in self._models else model for model, digest in pairs]

    def note_checkpoint(self, point: Point, digests: Sequence[bytes | None]) -> None:
        """Remember the digests of the latest checkpoint that is written here. No site has the models of older ones."""
        self._stored = {point: list(digests)}

    def digests_at(self, point: Point) -> list[bytes | None]:
        return self._stored.get(point, [])
